"""A model's pass as a list of operations, and that list as the kernel takes it."""

import functools
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from hf_hybrid_spec.backends.cpu.kernels import structs
from hf_hybrid_spec.backends.cpu.kernels.structs import Matrix, OpKind


class Buffer(NamedTuple):
    """Activations, with a row of `width` floats for each token."""

    name: str
    width: int


NOTHING = Buffer("", 0)
LOGITS = "logits"  # the name of the one buffer that lies outside the workspace
_IN_PLACE = (
    OpKind.ROPE,
    OpKind.GATHER,
    OpKind.GATE,
    OpKind.ADD,
    OpKind.SCALE,
)  # they need what `out` holds


class Op(NamedTuple):
    """One step of a pass. csrc/rows.h and csrc/library.c say what each kind does."""

    kind: OpKind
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


class AssembledProgram(structs.Program):
    products: list[Product]


def _steps(ops: Sequence[Op]) -> Iterator[list[Op]]:
    """Yields each operation alone, except that consecutive matmuls of one input stay together."""
    for matmul_input, group in groupby(ops, _matmul_input):
        if matmul_input is None:
            yield from ([op] for op in group)
        else:
            yield list(group)


def _matmul_input(op: Op) -> tuple[Buffer, int] | None:
    """A matmul's input and its type of matrix, which decides the packing. None for other ops."""
    return (op.source, op.matrix.type) if op.kind is OpKind.MATMUL else None


@functools.lru_cache(maxsize=16)  # every call reads the model again, and mostly finds it unchanged
def assemble(ops: tuple[Op, ...], itemsize: int) -> AssembledProgram:
    """Lays out the buffers, and marks where threads must meet. A weight has `itemsize` bytes."""
    ops = tuple(_with_packing(_with_selection(ops), itemsize))
    places, buffer_floats = _lay_out(ops)
    matmuls = [index for index, op in enumerate(ops) if op.kind is OpKind.MATMUL]
    following = dict(zip(matmuls, [*matmuls[1:], matmuls[0]], strict=True))  # it is prefetched
    cut = _after_last_lasting(ops)
    table = []
    tap_floats = 0
    for index, op in enumerate(ops):
        settings = op.settings
        if op.kind in (OpKind.PACK, OpKind.MATMUL):
            settings += (following.get(index, 0),)
        elif op.kind is OpKind.EXPERTS:
            settings += (structs.shift_of([op.matrix], itemsize),)
        elif op.kind is OpKind.TAP:
            tap_floats += op.source.width
        waits = index > 0 and (index == cut or _must_wait(ops[index - 1], op))
        operands = *places[op.out], *places[op.source], *places[op.side], *op.matrix.fields
        table.append(structs.OPS[op.kind].pack(op.kind, waits, index >= cut, *operands, *settings))
    program = AssembledProgram(b"".join(table), len(ops), buffer_floats, tap_floats)
    program.products = _products(ops[:cut], places)
    return program


def _lay_out(ops: Sequence[Op]) -> tuple[dict[Buffer, tuple[int, int]], int]:
    """Each buffer's offset and width in the workspace, and the floats that a token takes there."""
    places = {}
    used = 0
    for buffer in dict.fromkeys(buffer for op in ops for buffer in (op.out, op.source, op.side)):
        if buffer.name == LOGITS:
            places[buffer] = -1, buffer.width
        else:
            places[buffer] = used, buffer.width
            used += _padded(buffer.width)
    return places, used


def _products(ops: Sequence[Op], places: dict[Buffer, tuple[int, int]]) -> list[Product]:
    """The matmuls by plain weights whose input can still be read as it was before its packing."""
    products = []
    unpacked = NOTHING
    for index, op in enumerate(ops):
        if op.kind is OpKind.PACK:
            unpacked = op.source
        elif op.kind is OpKind.MATMUL and unpacked != NOTHING:
            if op.matrix.type == structs.FLOATS:
                products.append(Product(index, op.matrix, places[unpacked], places[op.out]))
            if op.out == unpacked:  # it is overwritten, so only its packing is left
                unpacked = NOTHING
    return products


def _after_last_lasting(ops: Sequence[Op]) -> int:
    return max((index + 1 for index, op in enumerate(ops) if op.is_lasting), default=0)


def _with_selection(ops: Sequence[Op]) -> list[Op]:
    """What only leads to logits runs only on the tokens whose logits are wanted.

    Their rows of the buffers that are still to be read are first selected into new buffers.
    """
    cut = _after_last_lasting(ops)
    names = {NOTHING: NOTHING}
    for op in ops[cut:]:
        reads = (op.source, op.side, op.out) if op.kind in _IN_PLACE else (op.source, op.side)
        for buffer in reads:
            names.setdefault(buffer, buffer._replace(name=f"selected {buffer.name}"))
        names.setdefault(op.out, op.out)
    selection = [Op(OpKind.SELECT, new, old) for old, new in names.items() if new != old]
    tail = (
        op._replace(out=names[op.out], source=names[op.source], side=names[op.side])
        for op in ops[cut:]
    )
    return [*ops[:cut], *selection, *tail]


def _with_packing(ops: Sequence[Op], itemsize: int) -> Iterator[Op]:
    """A matmul reads its input in an order of its own, so that is packed before it."""
    widest = max(op.source.width for op in ops if op.kind is OpKind.MATMUL)
    packed = Buffer("packed", _padded(widest))
    for step in _steps(ops):
        first = step[0]
        if first.kind is not OpKind.MATMUL:
            yield first
            continue
        shift = (structs.shift_of([op.matrix for op in step], itemsize),)
        yield Op(OpKind.PACK, packed, first.source, first.matrix, shift)
        yield from (Op(OpKind.MATMUL, op.out, packed, op.matrix, shift) for op in step)


def _must_wait(before: Op, op: Op) -> bool:
    """Whether the threads must meet between these two operations.

    Row by row, each thread keeps its own tokens. Matmuls of one input are independent.
    """
    if op.kind < OpKind.MATMUL:
        return before.kind >= OpKind.MATMUL or op.kind is OpKind.CONVOLVE  # it reads the ancestors
    return not (before.kind is op.kind is OpKind.MATMUL)


def _padded(width: int) -> int:
    return width + -width % structs.STEP
