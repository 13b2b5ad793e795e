"""Attention over a tree, with its keys and values in a pool's slots.

A token's keys are cut into splits at fixed columns. Each split is summed block by block, and the
splits are then folded together in order. A key that the token does not see changes no bit, so it
does not matter which program does which step, or for which other tokens.

`attend` is launched twice. First, tiles of any nodes sum the whole blocks of their row's text, and
leave parts. Then each tile of one branch folds those, and goes on through its own ancestors. One
compiled kernel does both, so its sums have one order. The fields are those of packing.py, and
scores are in units of log 2.
"""

import triton
import triton.language as tl

_LOG2_E = tl.constexpr(1.4426950408889634)
_NO_SCORE = tl.constexpr(-1e30)


@triton.jit(do_not_specialize=["tokens", "most_parts", "finishes"])
def attend(
    queries: tl.tensor,  # [tokens, heads, KEY_SIZE]
    keys: tl.tensor,  # [slots, KEY_HEADS, KEY_SIZE]
    values: tl.tensor,  # [slots, KEY_HEADS, VALUE_SIZE]
    sinks: tl.tensor,  # [heads] or None: the score of a key whose value is zero
    output: tl.tensor,  # [tokens, heads, VALUE_SIZE]
    parts: tl.tensor,  # [tokens, most_parts, heads, VALUE_SIZE]
    sums: tl.tensor,  # [tokens, most_parts, heads, 2]: each part's top score and its total
    tiles: tl.tensor,
    tile_count: tl.tensor,
    counts: tl.tensor,
    columns: tl.tensor,
    table: tl.tensor,
    scale: tl.tensor,
    tokens: tl.tensor,
    most_parts: tl.tensor,  # of a token; with 0, the second launch is the only one
    finishes: tl.tensor,  # 1 in the second launch, and 0 in the first
    CAP: tl.constexpr,  # 0: none
    WINDOW: tl.constexpr,  # 0: none
    IS_CHUNKED: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,  # the heads of queries that share a head of keys
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEY_LANES: tl.constexpr,  # this and the next are those sizes as powers of two
    VALUE_LANES: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_HEADS: tl.constexpr,  # of a group, that one program takes
    BLOCK: tl.constexpr,  # the keys that it takes at a time
    SPLIT: tl.constexpr,  # the keys of each of the first splits
    PRECISION: tl.constexpr,
) -> None:
    """The grid's first axis takes the tiles, or their parts, in turns, and its second the heads."""
    LANES: tl.constexpr = TILE_TOKENS * TILE_HEADS
    HEADS: tl.constexpr = KEY_HEADS * GROUP
    programs_of_group = (GROUP + TILE_HEADS - 1) // TILE_HEADS
    key_head = tl.program_id(1) // programs_of_group
    in_tile = tl.arange(0, LANES) // TILE_HEADS
    in_group = tl.program_id(1) % programs_of_group * TILE_HEADS + tl.arange(0, LANES) % TILE_HEADS
    head = key_head * GROUP + in_group
    key_lane = tl.arange(0, KEY_LANES)[None, :]
    value_lane = tl.arange(0, VALUE_LANES)[None, :]
    turns = tl.where(finishes != 0, 1, tl.load(counts + 1))
    for item in range(tl.program_id(0), tl.load(tile_count) * turns, tl.num_programs(0)):
        tile = tiles + item // turns * 5
        first = tl.load(tile)
        count = tl.load(tile + 1)
        origin = tl.load(tile + 2)
        past = tl.load(tile + 3)
        text = tl.load(tile + 4)

        # The parts hold the first `shared` keys. Each holds one split, but the first holds more
        # if there are too many.
        shared = tl.where(most_parts > 0, past // BLOCK * BLOCK, 0)
        splits = _split_of(shared - 1, SPLIT) + 1
        part_count = tl.minimum(splits, most_parts)
        surplus = splits - part_count
        floor = _lowest_seen(past, WINDOW, IS_CHUNKED)  # the parts below it are left out
        part = item % turns
        if finishes != 0:
            begin = shared
            end = past + first - origin + count
        else:
            begin = tl.where(part == 0, 0, _start_of(surplus + part, SPLIT))
            end = tl.minimum(_start_of(surplus + part + 1, SPLIT), shared)

        if tl.maximum(begin, floor) < end:
            is_real = (in_tile < count) & (in_group < GROUP)
            is_result = is_real[:, None] & (value_lane < VALUE_SIZE)
            token = tl.load(table + first + in_tile, is_real, other=0).to(tl.int64)
            column = tl.load(columns + token, is_real, other=end)[:, None]
            lowest = _lowest_seen(column, WINDOW, IS_CHUNKED)
            query_lanes = queries + (token * HEADS + head)[:, None] * KEY_SIZE + key_lane
            query = tl.load(query_lanes, is_real[:, None] & (key_lane < KEY_SIZE), other=0.0)
            first_rows = token * most_parts * HEADS + head  # of the `parts` and the `sums`

            all_top = tl.full((LANES,), _NO_SCORE, tl.float32)
            all_total = tl.full((LANES,), 0.0, tl.float32)
            all_result = tl.full((LANES, VALUE_LANES), 0.0, tl.float32)
            last_part = tl.where((finishes != 0) & (floor < shared), part_count - 1, -1)
            first_part = tl.maximum(_split_of(floor, SPLIT) - surplus, 0)
            for earlier in range(first_part, last_part):
                top, total, result = _part_at(
                    parts, sums, first_rows + earlier * HEADS, is_real, VALUE_SIZE, VALUE_LANES
                )
                all_top, all_total, all_result = _folded(
                    all_top, all_total, all_result, top, total, result
                )

            # The last part's split may have more keys, so its sums go on.
            goes_on = is_real & (last_part >= 0)
            top, total, result = _part_at(
                parts, sums, first_rows + last_part * HEADS, goes_on, VALUE_SIZE, VALUE_LANES
            )
            first_split = _split_of(tl.maximum(begin - finishes, 0), SPLIT)
            if WINDOW > 0:
                begin = tl.maximum(begin, tl.min(lowest) // BLOCK * BLOCK)
            path = origin + tl.load(counts + 2) - past  # where a branch has its slots, by column
            for split in range(first_split, _split_of(end - 1, SPLIT) + 1):
                split_begin = tl.maximum(_start_of(split, SPLIT), begin)
                split_end = tl.minimum(_start_of(split + 1, SPLIT), end)
                for block_begin in range(split_begin, split_end, BLOCK):
                    index = block_begin + tl.arange(0, BLOCK)
                    entry = index + tl.where(index < past, text, path)
                    slot = tl.load(table + entry, index < end, other=0)  # slot 0 holds zeros
                    row = (slot.to(tl.int64) * KEY_HEADS + key_head)[:, None]
                    key = tl.load(keys + row * KEY_SIZE + key_lane, key_lane < KEY_SIZE, other=0.0)
                    value_lanes = values + row * VALUE_SIZE + value_lane
                    value = tl.load(value_lanes, value_lane < VALUE_SIZE, other=0.0)
                    scores = tl.dot(query, tl.trans(key), input_precision=PRECISION) * scale
                    if CAP > 0:  # CAP * tanh(scores / CAP)
                        scores = CAP - 2 * CAP / (1 + tl.exp(scores * (2 / CAP)))
                    is_seen = (index[None, :] <= column) & (index[None, :] >= lowest)
                    scores = tl.where(is_seen, scores * _LOG2_E, float("-inf"))
                    top, total, result = _with_block(top, total, result, scores, value, PRECISION)
                all_top, all_total, all_result = _folded(
                    all_top, all_total, all_result, top, total, result
                )
                top = tl.full((LANES,), _NO_SCORE, tl.float32)
                total = tl.full((LANES,), 0.0, tl.float32)
                result = tl.full((LANES, VALUE_LANES), 0.0, tl.float32)

            if finishes != 0:
                if sinks is not None:
                    sink = tl.load(sinks + head, is_real, other=0.0).to(tl.float32) * _LOG2_E
                    all_top, all_total, all_result = _folded(
                        all_top, all_total, all_result, sink, total + 1, result
                    )
                outputs = output + (token * HEADS + head)[:, None] * VALUE_SIZE + value_lane
                tl.store(outputs, all_result / all_total[:, None], is_result)
            else:
                rows = first_rows + part * HEADS
                tl.store(parts + rows[:, None] * VALUE_SIZE + value_lane, all_result, is_result)
                tl.store(sums + 2 * rows, all_top, is_real)
                tl.store(sums + 2 * rows + 1, all_total, is_real)

    # The padding gets zeros.
    padding_start = tl.load(counts) + tl.program_id(0) * TILE_TOKENS
    for start in range(padding_start, tokens * finishes, tl.num_programs(0) * TILE_TOKENS):
        is_padding = (start + in_tile < tokens) & (in_group < GROUP)
        padding = ((start + in_tile) * HEADS + head)[:, None] * VALUE_SIZE + value_lane
        tl.store(output + padding, 0.0, is_padding[:, None] & (value_lane < VALUE_SIZE))


@triton.jit
def _start_of(split: tl.tensor, SPLIT: tl.constexpr) -> tl.tensor:
    """The first column of a split. After the first 16, their size doubles with every 8."""
    doublings = tl.maximum(split // 8 - 1, 0)
    return (split - 8 * doublings) * SPLIT << doublings


@triton.jit
def _split_of(column: tl.tensor, SPLIT: tl.constexpr) -> tl.tensor:
    return tl.sum((_start_of(tl.arange(0, 128), SPLIT) <= column).to(tl.int32)) - 1


@triton.jit
def _lowest_seen(column: tl.tensor, WINDOW: tl.constexpr, IS_CHUNKED: tl.constexpr) -> tl.tensor:
    if WINDOW == 0:
        lowest = column * 0
    elif IS_CHUNKED:
        lowest = column // WINDOW * WINDOW
    else:
        lowest = tl.maximum(column - WINDOW + 1, 0)
    return lowest


@triton.jit
def _part_at(
    parts: tl.tensor,
    sums: tl.tensor,
    rows: tl.tensor,
    is_there: tl.tensor,
    SIZE: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    """Its top scores, totals and results. Where it is not there, those of no keys."""
    lane = tl.arange(0, LANES)[None, :]
    top = tl.load(sums + 2 * rows, is_there, other=_NO_SCORE)
    total = tl.load(sums + 2 * rows + 1, is_there, other=0.0)
    is_result = is_there[:, None] & (lane < SIZE)
    return top, total, tl.load(parts + rows[:, None] * SIZE + lane, is_result, other=0.0)


@triton.jit
def _with_block(
    top: tl.tensor,
    total: tl.tensor,
    result: tl.tensor,
    scores: tl.tensor,
    values: tl.tensor,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    new_top = tl.maximum(top, tl.max(scores, 1))
    decay = tl.exp2(top - new_top)
    shares = tl.exp2(scores - new_top[:, None])
    result = result * decay[:, None]
    result = tl.dot(shares.to(values.dtype), values, result, input_precision=PRECISION)
    return new_top, total * decay + tl.sum(shares, 1), result


@triton.jit
def _folded(
    top: tl.tensor,
    total: tl.tensor,
    result: tl.tensor,
    later_top: tl.tensor,
    later_total: tl.tensor,
    later_result: tl.tensor,
) -> tl.tensor:
    """The sums over two spans of keys. If one span has none, they are exactly the other's."""
    new_top = tl.maximum(top, later_top)
    share = tl.exp2(top - new_top)
    later_share = tl.exp2(later_top - new_top)
    new_total = total * share + later_total * later_share
    return new_top, new_total, result * share[:, None] + later_result * later_share[:, None]
