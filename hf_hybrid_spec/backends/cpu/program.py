"""A model's pass as a list of operations, and that list as the kernel takes it."""

import functools
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from hf_hybrid_spec.backends.cpu.kernels import structs
from hf_hybrid_spec.backends.cpu.kernels.structs import Kind, Matrix


class Buffer(NamedTuple):
    """Activations, with a row of `width` floats for each token."""

    name: str
    width: int


NOTHING = Buffer("", 0)
LOGITS = "logits"  # the name of the one buffer that lies outside the workspace
_IN_PLACE = Kind.ROPE, Kind.GATHER, Kind.GATE, Kind.ADD, Kind.SCALE  # they need what `out` holds


class Op(NamedTuple):
    """One step of a pass. csrc/rows.h and csrc/library.c say what each kind does."""

    kind: Kind
    out: Buffer = NOTHING
    source: Buffer = NOTHING
    matrix: Matrix = Matrix()
    settings: tuple[float, ...] = ()  # its member of the union in csrc/program.h
    side: Buffer = NOTHING
    is_lasting: bool = False  # whether it has an effect beside the logits, so every token needs it
    is_sensitive: bool = False  # whether the 4-bit copy should read the exact matrix


class Product(NamedTuple):
    """A matmul of every token by plain weights. Its buffers are each an offset and a width."""

    place: int  # among the operations
    matrix: Matrix
    source: tuple[int, int]
    out: tuple[int, int]


class Program(structs.Program):
    products: list[Product]


def _steps(ops: Sequence[Op]) -> Iterator[list[Op]]:
    """Each operation by itself, except that consecutive matmuls of one input stay together."""
    for key, group in groupby(
        ops, lambda op: op.kind is Kind.MATMUL and (op.source, op.matrix.type)
    ):
        members = list(group)
        yield from [members] if key else ([op] for op in members)


@functools.lru_cache(maxsize=16)  # every call reads the model again, and mostly finds it unchanged
def assemble(ops: tuple[Op, ...], itemsize: int) -> Program:
    """Lays out the buffers, and marks where threads must meet. A weight has `itemsize` bytes."""
    ops = tuple(_with_packing(_with_selection(ops), itemsize))
    places, used = dict[Buffer, tuple[int, int]](), 0
    for buffer in dict.fromkeys(own for op in ops for own in (op.out, op.source, op.side)):
        places[buffer] = -1 if buffer.name == LOGITS else used, buffer.width
        used += 0 if buffer.name == LOGITS else _padded(buffer.width)
    matmuls = [index for index, op in enumerate(ops) if op.kind is Kind.MATMUL]
    following = dict(zip(matmuls, [*matmuls[1:], matmuls[0]], strict=True))  # it is prefetched
    table, cut, tapped = [], _after_last_lasting(ops), 0
    products, unpacked = [], NOTHING
    for index, op in enumerate(ops):
        settings = op.settings
        if op.kind is Kind.PACK:
            unpacked = op.source
        elif op.kind is Kind.MATMUL:
            if op.matrix.type == structs.FLOATS and index < cut and unpacked != NOTHING:
                products.append(Product(index, op.matrix, places[unpacked], places[op.out]))
            unpacked = NOTHING if op.out == unpacked else unpacked  # then only its packing is left
        if op.kind in (Kind.PACK, Kind.MATMUL):
            settings += (following.get(index, 0),)
        elif op.kind is Kind.EXPERTS:
            settings += (structs.shift_of([op.matrix], itemsize),)
        elif op.kind is Kind.TAP:
            tapped += op.source.width
        waits = index > 0 and (index == cut or _must_wait(ops[index - 1], op))
        operands = *places[op.out], *places[op.source], *places[op.side], *op.matrix.fields
        table.append(structs.OPS[op.kind].pack(op.kind, waits, index >= cut, *operands, *settings))
    program = Program(b"".join(table), len(ops), used, tapped)
    program.products = products
    return program


def _after_last_lasting(ops: Sequence[Op]) -> int:
    return max((index + 1 for index, op in enumerate(ops) if op.is_lasting), default=0)


def _with_selection(ops: Sequence[Op]) -> list[Op]:
    """What only leads to logits runs only on the tokens whose logits are wanted.

    Their rows of the buffers that are still to be read are first selected into new buffers.
    """
    cut, names = _after_last_lasting(ops), {NOTHING: NOTHING}
    for op in ops[cut:]:
        for own in op.source, op.side, op.out if op.kind in _IN_PLACE else NOTHING:
            names.setdefault(own, own._replace(name=f"selected {own.name}"))
        names.setdefault(op.out, op.out)
    selection = [Op(Kind.SELECT, new, old) for old, new in names.items() if new != old]
    tail = (
        op._replace(out=names[op.out], source=names[op.source], side=names[op.side])
        for op in ops[cut:]
    )
    return [*ops[:cut], *selection, *tail]


def _with_packing(ops: Sequence[Op], itemsize: int) -> Iterator[Op]:
    """A matmul reads its input in an order of its own, so that is packed before it."""
    widest = max(op.source.width for op in ops if op.kind is Kind.MATMUL)
    packed = Buffer("packed", _padded(widest))
    for step in _steps(ops):
        if (first := step[0]).kind is not Kind.MATMUL:
            yield first
            continue
        shift = (structs.shift_of([op.matrix for op in step], itemsize),)
        yield Op(Kind.PACK, packed, first.source, first.matrix, shift)
        yield from (Op(Kind.MATMUL, op.out, packed, op.matrix, shift) for op in step)


def _must_wait(before: Op, op: Op) -> bool:
    """Row by row, each thread keeps its own tokens. Matmuls of one input are independent."""
    if op.kind < Kind.MATMUL:
        return before.kind >= Kind.MATMUL or op.kind is Kind.CONVOLVE  # it reads the ancestors
    return not (before.kind is op.kind is Kind.MATMUL)


def _padded(width: int) -> int:
    return width + -width % structs.STEP
