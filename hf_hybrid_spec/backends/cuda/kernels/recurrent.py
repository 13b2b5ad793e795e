"""Short convolutions and the gated delta rule, over trees. memories.py has the layouts.

The rule takes one token after another, in a prompt too, since chunks would change its sums. Each
branch has its own programs, which start from the row's state and run its ancestors again.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from hf_hybrid_spec.backends.cuda.kernels import launching
from hf_hybrid_spec.backends.cuda.kernels.launching import launch, rows_of_program
from hf_hybrid_spec.backends.cuda.kernels.matmul import activated
from hf_hybrid_spec.backends.cuda.memories import MemoryLayout, RecurrentSizes, Step
from hf_hybrid_spec.backends.cuda.packing import Fields
from hf_hybrid_spec.engine.transfer import Upload

_CHANNELS, _ELEMENTS = 256, 1024  # that a program takes of a token, and in all
_VALUES = 8  # of a head, whose part of the state one warp holds in its registers
_BRANCHES_AT_ONCE = 32
_JOB_FIELDS = 5


def convolve(
    inputs: Tensor,
    weights: Tensor,
    is_activated: bool,
    fields: Fields,
    layout: MemoryLayout,
    at: int,
) -> Tensor:
    """Each channel of `inputs` [tokens, channels], in the layout's layer of the index `at`."""
    sizes, output = layout.sizes, inputs.new_empty(inputs.shape)
    tokens = rows_of_program(inputs, _CHANNELS, _ELEMENTS)
    launch(
        _convolve,
        (triton.cdiv(len(inputs), tokens), triton.cdiv(sizes.channels, _CHANNELS)),
        *(inputs.contiguous(), weights.contiguous(), output, fields.counts, fields.pieces),
        *(fields.places, fields.depths, fields.table, fields.rows.view(torch.int64)),
        *(len(inputs), at),
        IS_ACTIVATED=is_activated,
        TAPS=sizes.taps,
        TOKENS=tokens,
        LANES=_CHANNELS,
        **_layout_options(layout),
    )
    return output


def recall(
    convolved: Tensor, gates: Sequence[Tensor], fields: Fields, layout: MemoryLayout, at: int
) -> Tensor:
    """The rule's results [tokens, heads * value size], from the queries, keys and values.

    `gates` are the inputs [tokens, heads] of beta and of the decay, and then the layer's `A_log`
    and `dt_bias`.
    """
    sizes, tokens = layout.sizes, len(convolved)
    output = convolved.new_zeros((tokens, sizes.heads * sizes.value_size))
    heads, values, branches = 1, _VALUES, min(tokens, _BRANCHES_AT_ONCE)
    if not launching.is_compiled_for(convolved):
        heads, values = map(triton.next_power_of_2, (sizes.heads, sizes.value_size))
        branches = 1
    launch(
        _recall,
        (branches, triton.cdiv(sizes.heads, heads), triton.cdiv(sizes.value_size, values)),
        *(convolved, *(gate.contiguous() for gate in gates), output, fields.branch_count),
        *(fields.branches, fields.pieces, fields.table, fields.rows.view(torch.int64), at),
        HEAD_LANES=heads,
        KEY_LANES=triton.next_power_of_2(sizes.key_size),
        VALUE_LANES=values,
        **_layout_options(layout),
        **_head_options(sizes),
        num_warps=1,
    )
    return output


def keep(steps: Sequence[Step], paths: Sequence[list[int]], layout: MemoryLayout) -> None:
    """Write each step's memory after a path of its nodes, for all layers in one launch."""
    jobs, nodes = list[int](), list[int]()
    for step, path in zip(steps, paths, strict=True):
        jobs += *step.addresses, _JOB_FIELDS * len(steps) + len(nodes), len(path)
        nodes += path
    table = Upload(jobs + nodes, steps[0].after.device).get()
    sizes, lanes = layout.sizes, rows_of_program(table, 1, _ELEMENTS)
    window_programs = triton.cdiv(sizes.window, lanes)
    programs = window_programs + triton.cdiv(sizes.floats - sizes.window, lanes)
    launch(
        _keep,
        (programs, len(layout.layers), len(steps)),
        table,
        TAPS=sizes.taps,
        WINDOW_PROGRAMS=window_programs,
        LANES=lanes,
        **_layout_options(layout),
        **_head_options(sizes),
    )


def _layout_options(layout: MemoryLayout) -> dict[str, int]:
    sizes = layout.sizes
    return {
        "LAYERS": len(layout.layers),
        "CHANNELS": sizes.channels,
        "FLOATS": sizes.floats,
        "NOTED": sizes.noted,
    }


def _head_options(sizes: RecurrentSizes) -> dict[str, int]:
    return {
        "HEADS": sizes.heads,
        "KEY_HEADS": sizes.key_heads,
        "KEY_SIZE": sizes.key_size,
        "VALUE_SIZE": sizes.value_size,
    }


@triton.jit
def _floats_at(address: tl.tensor) -> tl.tensor:
    return address.to(tl.pointer_type(tl.float32))


@triton.jit(do_not_specialize=["tokens", "layer"])
def _convolve(
    inputs: tl.tensor,
    weights: tl.tensor,  # [CHANNELS, TAPS], with the oldest input's first
    output: tl.tensor,
    counts: tl.tensor,
    pieces: tl.tensor,
    places: tl.tensor,
    depths: tl.tensor,
    table: tl.tensor,
    rows: tl.tensor,
    tokens: tl.tensor,
    layer: tl.tensor,
    IS_ACTIVATED: tl.constexpr,
    TAPS: tl.constexpr,
    TOKENS: tl.constexpr,
    LANES: tl.constexpr,
    LAYERS: tl.constexpr,
    CHANNELS: tl.constexpr,
    FLOATS: tl.constexpr,
    NOTED: tl.constexpr,
) -> None:
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None].to(tl.int64)
    channel = tl.program_id(1) * LANES + tl.arange(0, LANES)[None, :]
    is_real = token < tl.load(counts)
    is_inside = is_real & (channel < CHANNELS)
    place = tl.load(places + token, is_real, other=0)
    depth = tl.load(depths + token, is_real, other=0)
    row = rows + 5 * tl.load(pieces + token, is_real, other=0)
    before = _floats_at(tl.load(row)) + layer * FLOATS + channel
    after = _floats_at(tl.load(row + 1)) + layer * FLOATS + channel
    notes = tl.load(row + 2)
    ends_text = is_inside & (notes == 0) & (token == tl.load(row + 4))
    sums = tl.full((TOKENS, LANES), 0.0, tl.float32)
    for tap in tl.static_range(TAPS):
        steps_up = TAPS - 1 - tap
        is_new = depth >= steps_up
        source = tl.load(table + place - steps_up, is_real & is_new, other=0).to(tl.int64)
        new = tl.load(inputs + source * CHANNELS + channel, is_inside & is_new, other=0.0)
        is_old = is_inside & (depth < steps_up)
        old = tl.load(before + (depth + tap + 1) * CHANNELS, is_old, other=0.0)
        number = tl.where(is_new, new.to(tl.float32), old)
        weight = tl.load(weights + channel * TAPS + tap, channel < CHANNELS, other=0.0)
        sums += number * weight.to(tl.float32)
        tl.store(after + tap * CHANNELS, number, ends_text)
        if tap == TAPS - 1:
            note = ((token - tl.load(row + 3)) * LAYERS + layer) * NOTED
            tl.store(_floats_at(notes) + note + channel, number, is_inside & (notes != 0))
    if IS_ACTIVATED:
        sums = activated(sums, "silu")
    tl.store(output + token * CHANNELS + channel, sums, (token < tokens) & (channel < CHANNELS))


@triton.jit(do_not_specialize=["layer"])
def _recall(
    convolved: tl.tensor,
    beta_inputs: tl.tensor,
    decay_inputs: tl.tensor,
    log_rates: tl.tensor,
    decay_bias: tl.tensor,
    output: tl.tensor,
    branch_count: tl.tensor,
    branches: tl.tensor,
    pieces: tl.tensor,
    table: tl.tensor,
    rows: tl.tensor,
    layer: tl.tensor,
    HEAD_LANES: tl.constexpr,
    KEY_LANES: tl.constexpr,
    VALUE_LANES: tl.constexpr,
    LAYERS: tl.constexpr,
    CHANNELS: tl.constexpr,
    FLOATS: tl.constexpr,
    NOTED: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
) -> None:
    """Its tiles are [heads, keys, values]."""
    KEYS: tl.constexpr = KEY_HEADS * KEY_SIZE
    VALUES: tl.constexpr = HEADS * VALUE_SIZE
    head = tl.program_id(1) * HEAD_LANES + tl.arange(0, HEAD_LANES)[:, None, None]
    key_lane = tl.arange(0, KEY_LANES)[None, :, None]
    value_lane = tl.program_id(2) * VALUE_LANES + tl.arange(0, VALUE_LANES)[None, None, :]
    is_head = head < HEADS
    is_key = is_head & (key_lane < KEY_SIZE)
    is_value = is_head & (value_lane < VALUE_SIZE)
    of_key = head // (HEADS // KEY_HEADS) * KEY_SIZE + key_lane
    of_value = head * VALUE_SIZE + value_lane
    of_state = (layer + 1) * FLOATS - VALUES * KEY_SIZE
    of_state += (head * KEY_SIZE + key_lane) * VALUE_SIZE + value_lane
    rate = tl.exp(tl.load(log_rates + head, is_head, other=0.0).to(tl.float32))
    bias = tl.load(decay_bias + head, is_head, other=0.0).to(tl.float32)
    for branch in range(tl.program_id(0), tl.load(branch_count), tl.num_programs(0)):
        first = tl.load(branches + 3 * branch)
        end = first + tl.load(branches + 3 * branch + 1)
        root = tl.load(branches + 3 * branch + 2)
        row = rows + 5 * tl.load(pieces + tl.load(table + first))
        notes, origin = tl.load(row + 2), tl.load(row + 3)
        state = tl.load(_floats_at(tl.load(row)) + of_state, is_key & is_value, other=0.0)
        token = tl.load(table + root).to(tl.int64)
        raw_query, raw_key, raw_value, raw_beta, raw_time = _operands_of(
            convolved, beta_inputs, decay_inputs, token,
            head, is_head, of_key, is_key, of_value, is_value, CHANNELS, KEYS, HEADS,
        )  # fmt: skip
        for place in range(root, end):
            query, key = _unit(raw_query) * KEY_SIZE**-0.5, _unit(raw_key)
            value, beta = raw_value.to(tl.float32), raw_beta.to(tl.float32)
            time = raw_time.to(tl.float32)
            # The next token's operands are loaded while this one's step runs.
            later = tl.load(table + tl.minimum(place + 1, end - 1)).to(tl.int64)
            raw_query, raw_key, raw_value, raw_beta, raw_time = _operands_of(
                convolved, beta_inputs, decay_inputs, later,
                head, is_head, of_key, is_key, of_value, is_value, CHANNELS, KEYS, HEADS,
            )  # fmt: skip
            decay = tl.exp(-rate * _softplus(time + bias))
            state = state * decay
            update = (value - tl.sum(state * key, 1)[:, None, :]) / (1 + tl.exp(-beta))
            state = state + key * update
            if place >= first:
                result = tl.sum(state * query, 1)[:, None, :]
                tl.store(output + token * VALUES + of_value, result, is_value)
                if notes != 0:
                    note = _floats_at(notes) + ((token - origin) * LAYERS + layer) * NOTED
                    tl.store(note + CHANNELS + of_key, key, is_key)
                    tl.store(note + CHANNELS + KEYS + of_value, update, is_value)
                    tl.store(note + CHANNELS + KEYS + VALUES + head, decay, is_head)
            token = later
        if notes == 0:
            tl.store(_floats_at(tl.load(row + 1)) + of_state, state, is_key & is_value)


@triton.jit
def _operands_of(
    convolved: tl.tensor,
    beta_inputs: tl.tensor,
    decay_inputs: tl.tensor,
    token: tl.tensor,
    head: tl.tensor,
    is_head: tl.tensor,
    of_key: tl.tensor,
    is_key: tl.tensor,
    of_value: tl.tensor,
    is_value: tl.tensor,
    CHANNELS: tl.constexpr,
    KEYS: tl.constexpr,
    HEADS: tl.constexpr,
) -> tl.tensor:
    query = tl.load(convolved + token * CHANNELS + of_key, is_key, other=0.0)
    key = tl.load(convolved + token * CHANNELS + KEYS + of_key, is_key, other=0.0)
    value = tl.load(convolved + token * CHANNELS + 2 * KEYS + of_value, is_value, other=0.0)
    beta = tl.load(beta_inputs + token * HEADS + head, is_head, other=0.0)
    time = tl.load(decay_inputs + token * HEADS + head, is_head, other=0.0)
    return query, key, value, beta, time


@triton.jit
def _unit(numbers: tl.tensor) -> tl.tensor:
    numbers = numbers.to(tl.float32)
    return numbers * tl.rsqrt(tl.sum(numbers * numbers, 1) + 1e-6)[:, None, :]


@triton.jit
def _softplus(numbers: tl.tensor) -> tl.tensor:
    return tl.maximum(numbers, 0.0) + tl.log(1 + tl.exp(-tl.abs(numbers)))


@triton.jit
def _keep(
    jobs: tl.tensor,  # for each row its addresses, where this has its path, and that path's length
    TAPS: tl.constexpr,
    WINDOW_PROGRAMS: tl.constexpr,
    LANES: tl.constexpr,
    LAYERS: tl.constexpr,
    CHANNELS: tl.constexpr,
    FLOATS: tl.constexpr,
    NOTED: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
) -> None:
    """It does to each number of a state just what `_recall` did, so the bits are the same."""
    WINDOW: tl.constexpr = TAPS * CHANNELS
    layer, job = tl.program_id(1), jobs + 5 * tl.program_id(2)
    before = _floats_at(tl.load(job)) + layer * FLOATS
    after = _floats_at(tl.load(job + 1)) + layer * FLOATS
    notes = _floats_at(tl.load(job + 2)) + layer * NOTED
    path, length = jobs + tl.load(job + 3), tl.load(job + 4).to(tl.int32)
    if tl.program_id(0) < WINDOW_PROGRAMS:
        place = tl.program_id(0) * LANES + tl.arange(0, LANES)
        depth = place // CHANNELS + length - TAPS
        is_new = (place < WINDOW) & (depth >= 0)
        node = tl.load(path + depth, is_new, other=0)
        new = tl.load(notes + node * (LAYERS * NOTED) + place % CHANNELS, is_new, other=0.0)
        old = tl.load(before + place + length * CHANNELS, depth < 0, other=0.0)
        tl.store(after + place, tl.where(is_new, new, old), place < WINDOW)
    elif HEADS > 0:
        KEYS: tl.constexpr = KEY_HEADS * KEY_SIZE
        cell = (tl.program_id(0) - WINDOW_PROGRAMS) * LANES + tl.arange(0, LANES)
        is_cell = cell < FLOATS - WINDOW
        head = cell // (KEY_SIZE * VALUE_SIZE)
        of_key = head // (HEADS // KEY_HEADS) * KEY_SIZE + cell // VALUE_SIZE % KEY_SIZE
        of_update = KEYS + head * VALUE_SIZE + cell % VALUE_SIZE
        state = tl.load(before + WINDOW + cell, is_cell)
        for step in range(0, length):
            note = notes + tl.load(path + step) * (LAYERS * NOTED) + CHANNELS
            state = state * tl.load(note + KEYS + HEADS * VALUE_SIZE + head, is_cell)
            state = state + tl.load(note + of_key, is_cell) * tl.load(note + of_update, is_cell)
        tl.store(after + WINDOW + cell, state, is_cell)
