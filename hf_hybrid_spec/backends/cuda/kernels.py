"""Attention over a tree, with its keys and values in a pool's slots, in Triton.

`attend` gives each tile's result for one share of its keys, and `merge` weighs the shares. The
fields are those of packing.py. Scores are in units of log 2.
"""

import triton
import triton.language as tl


@triton.jit
def attend(
    queries: tl.tensor,  # [tokens, heads, KEY_SIZE]
    keys: tl.tensor,  # [slots, KEY_HEADS, KEY_SIZE]
    values: tl.tensor,  # [slots, KEY_HEADS, VALUE_SIZE]
    counts: tl.tensor,
    tiles: tl.tensor,
    columns: tl.tensor,
    numbers: tl.tensor,
    beyond: tl.tensor,
    table: tl.tensor,
    parts: tl.tensor,  # [tokens, splits, heads, VALUE_SIZE]
    weights: tl.tensor,  # [tokens, splits, heads]: the logarithm of each part's sum
    scale: tl.tensor,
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
    PRECISION: tl.constexpr,
) -> None:
    """The grid's first axis takes the shares of all tiles in turns, and its second the heads."""
    programs_of_group = (GROUP + TILE_HEADS - 1) // TILE_HEADS
    key_head = tl.program_id(1) // programs_of_group
    lane = tl.arange(0, TILE_TOKENS * TILE_HEADS)
    in_group = tl.program_id(1) % programs_of_group * TILE_HEADS + lane % TILE_HEADS
    head = key_head * GROUP + in_group
    key_lane = tl.arange(0, KEY_LANES)[None, :]
    value_lane = tl.arange(0, VALUE_LANES)[None, :]
    splits = tl.load(counts + 2)
    for item in range(tl.program_id(0), tl.load(counts + 1) * splits, tl.num_programs(0)):
        tile = tiles + item // splits * 5
        first = tl.load(tile)
        count = tl.load(tile + 1)
        origin = tl.load(tile + 2)
        past = tl.load(tile + 3)
        slots = table + tl.load(tile + 4)
        token = first + lane // TILE_HEADS
        is_real = (lane // TILE_HEADS < count) & (in_group < GROUP)
        query_start = (token.to(tl.int64) * (KEY_HEADS * GROUP) + head) * KEY_SIZE
        is_query = is_real[:, None] & (key_lane < KEY_SIZE)
        query = tl.load(queries + query_start[:, None] + key_lane, is_query, other=0.0)
        number = tl.load(numbers + token, is_real, other=0)[:, None]

        # A parent comes before its children, so the tile sees no key past its own last token.
        end = past + first - origin + count
        begin = 0
        if WINDOW > 0:
            column = tl.load(columns + token, is_real, other=end)
            lowest = tl.maximum(column - WINDOW + 1, 0)  # the first column that each token sees
            if IS_CHUNKED:
                lowest = column // WINDOW * WINDOW
            begin = tl.min(lowest, 0)
        share = ((end - begin + splits - 1) // splits + BLOCK - 1) // BLOCK * BLOCK
        share_begin = begin + item % splits * share

        top = tl.full((TILE_TOKENS * TILE_HEADS,), -1e30, tl.float32)
        total = tl.full((TILE_TOKENS * TILE_HEADS,), 0.0, tl.float32)
        result = tl.full((TILE_TOKENS * TILE_HEADS, VALUE_LANES), 0.0, tl.float32)
        for block_begin in range(share_begin, tl.minimum(share_begin + share, end), BLOCK):
            index = block_begin + tl.arange(0, BLOCK)
            is_key = index < end
            slot = tl.load(slots + index, is_key, other=0).to(tl.int64)  # slot 0 holds zeros
            row = (slot * KEY_HEADS + key_head)[:, None]
            key = tl.load(keys + row * KEY_SIZE + key_lane, key_lane < KEY_SIZE, other=0.0)
            scores = tl.dot(query, tl.trans(key), input_precision=PRECISION) * scale
            if CAP > 0:
                scores = CAP - 2 * CAP / (1 + tl.exp(scores * (2 / CAP)))  # CAP * tanh(x / CAP)

            is_node = is_key & (index >= past)
            node = origin + index - past
            key_number = tl.load(numbers + node, is_node, other=0)[None, :]
            key_beyond = tl.load(beyond + node, is_node, other=2**30)[None, :]
            is_seen = is_key[None, :] & (key_number <= number) & (number < key_beyond)
            if WINDOW > 0:
                key_column = tl.where(is_node, tl.load(columns + node, is_node, other=0), index)
                is_seen = is_seen & (key_column[None, :] >= lowest[:, None])

            scores = tl.where(is_seen, scores * 1.4426950408889634, float("-inf"))
            new_top = tl.maximum(top, tl.max(scores, 1))
            decay = tl.exp2(top - new_top)
            shares = tl.exp2(scores - new_top[:, None])
            total = total * decay + tl.sum(shares, 1)
            value = tl.load(
                values + row * VALUE_SIZE + value_lane, value_lane < VALUE_SIZE, other=0.0
            )
            result = result * decay[:, None]
            result = tl.dot(shares.to(value.dtype), value, result, input_precision=PRECISION)
            top = new_top

        total = tl.maximum(total, 1e-30)  # a share may hold no key that a token sees
        part = (token.to(tl.int64) * splits + item % splits) * (KEY_HEADS * GROUP) + head
        is_result = is_real[:, None] & (value_lane < VALUE_SIZE)
        tl.store(
            parts + part[:, None] * VALUE_SIZE + value_lane, result / total[:, None], is_result
        )
        tl.store(weights + part, top + tl.log2(total), is_real)


@triton.jit(do_not_specialize=["size"])
def merge(
    parts: tl.tensor,
    weights: tl.tensor,
    counts: tl.tensor,
    sinks: tl.tensor,  # [HEADS]: the score of a key whose value is zero
    output: tl.tensor,  # [tokens, HEADS, VALUE_SIZE]
    size: tl.tensor,  # tokens times heads, with the padding, which gets zeros
    HAS_SINKS: tl.constexpr,
    HEADS: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    VALUE_LANES: tl.constexpr,
    BLOCK: tl.constexpr,  # the queries that one program takes
) -> None:
    query = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    token = query // HEADS
    head = query % HEADS
    lane = tl.arange(0, VALUE_LANES)[None, :]
    is_real = token < tl.load(counts)
    splits = tl.load(counts + 2)
    if HAS_SINKS:
        top = tl.maximum(tl.load(sinks + head).to(tl.float32) * 1.4426950408889634, -1e30)
        total = tl.full((BLOCK,), 1.0, tl.float32)
    else:
        top = tl.full((BLOCK,), -1e30, tl.float32)
        total = tl.full((BLOCK,), 0.0, tl.float32)
    result = tl.full((BLOCK, VALUE_LANES), 0.0, tl.float32)
    for split in range(0, splits):
        part = (token.to(tl.int64) * splits + split) * HEADS + head
        weight = tl.load(weights + part, is_real, other=0.0)
        is_part = is_real[:, None] & (lane < VALUE_SIZE)
        value = tl.load(parts + part[:, None] * VALUE_SIZE + lane, is_part, other=0.0)
        new_top = tl.maximum(top, weight)
        decay = tl.exp2(top - new_top)
        share = tl.exp2(weight - new_top)
        total = total * decay + share
        result = result * decay[:, None] + value * share[:, None]
        top = new_top
    is_output = (query < size)[:, None] & (lane < VALUE_SIZE)
    start = query.to(tl.int64)[:, None] * VALUE_SIZE
    tl.store(output + start + lane, result / total[:, None], is_output)
