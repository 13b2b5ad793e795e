"""A matrix product for few tokens, compiled for this processor by LLVM in a fraction of a second.

A pass over a few tokens should cost one sweep of the weights through memory. BLAS libraries first
repack the weights, which costs several. This kernel reads them where they lie: it holds a few
weight rows in the L1 cache, runs every token against them, and prefetches the next rows meanwhile.
It runs on PyTorch's own OpenMP threads, since a second pool would fight the first for the cores.
"""

import ctypes
import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import llvmlite.binding as llvm
import torch
from llvmlite import ir

ROWS = 4  # weight rows in a tile
# Tokens in a tile, by vector lanes: its sums, its inputs and one weight fill the registers.
TOKENS = {4: 3, 8: 3, 16: 6}
STRIDE = 32  # columns in one turn of the inner loop
CHUNK = 1024  # columns at a time, so that a tile's weights stay in the L1 cache
SWEEP = 48  # tokens in one sweep of the weights, so that their inputs stay in the L2 cache

_OPENMP = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")
_I8, _I16, _I32, _I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
_F32, _VOID, _PTR = ir.FloatType(), ir.VoidType(), ir.PointerType()
_ARGUMENTS = [_PTR, _PTR, _PTR, _I64, _I64, _I64]  # x, weight, out, tokens, rows, columns
_compiling = threading.Lock()


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether its numbers lie one after another in memory that it still has."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and tensor.is_contiguous()
        and tensor.untyped_storage().nbytes()
        >= tensor.nbytes + tensor.storage_offset() * tensor.itemsize
    )


def supports(weight: torch.Tensor) -> bool:
    """Whether `linear` can take this CPU weight on this machine."""
    rows, columns = weight.shape
    return (
        weight.dtype in (torch.float32, torch.bfloat16)
        and _is_plain(weight)
        and rows % ROWS == 0
        and columns % STRIDE == 0
        and _compiled(weight.dtype) is not None
    )


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """`F.linear`, summed in float32 if `supports` accepts the weight."""
    weight = weight.detach()  # holds the storage, even if another thread replaces `.data`
    (rows, columns), inputs = weight.shape, x.float().contiguous()
    entry = supports(weight) and _compiled(weight.dtype)
    if not entry or x.shape[-1] != columns or not _is_plain(inputs):
        return torch.nn.functional.linear(x, weight, bias)
    out = inputs.new_empty((*x.shape[:-1], rows))
    pointers = inputs.data_ptr(), weight.data_ptr(), out.data_ptr()
    entry(*pointers, inputs.numel() // columns, rows, columns, torch.get_num_threads())
    if bias is not None:
        out += bias
    return out if x.dtype is torch.float32 else out.to(x.dtype)


@functools.cache
def _compiled(dtype: torch.dtype) -> Callable[..., None] | None:
    """The entry point, or None where PyTorch has no GNU-compatible OpenMP or compiling fails."""
    with _compiling:
        try:
            return _compile(dtype)
        except Exception:
            return None


def _compile(dtype: torch.dtype) -> Callable[..., None]:
    runtime = ctypes.CDLL(torch._C.__file__)  # symbols resolve through its dependencies
    for name in _OPENMP:
        address = ctypes.cast(getattr(runtime, name), ctypes.c_void_p).value
        llvm.add_symbol(f"hybrid_spec_{name}", address)
    llvm.check_jit_execution()
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features()
    lanes = 16 if features.get("avx512f") else 8 if features.get("avx") else 4
    machine = llvm.Target.from_default_triple().create_target_machine(
        cpu=llvm.get_host_cpu_name(), features=features.flatten(), opt=2, jit=True
    )
    module = llvm.parse_assembly(str(_Program(dtype, lanes).module))
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    signature = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3, *[ctypes.c_int64] * 4)
    entry: Any = signature(engine.get_function_address("linear"))
    entry.engine = engine  # owns the machine code
    return entry


def _i64(value: int) -> ir.Constant:
    return ir.Constant(_I64, value)


class _Program:
    """The kernel as LLVM IR: `linear` starts a `worker` on each thread, which sweeps its rows."""

    def __init__(self, dtype: torch.dtype, lanes: int) -> None:
        self.module = ir.Module()
        self.lanes, self.tile = lanes, TOKENS[lanes]
        self.vector = ir.VectorType(_F32, lanes)
        self.element = _F32 if dtype is torch.float32 else _I16
        self.element_bytes = dtype.itemsize
        self.arguments = ir.LiteralStructType(_ARGUMENTS)
        self._entry(self._worker())

    def _begin(self, name: str, arguments: list[ir.Type]) -> ir.Function:
        function = ir.Function(self.module, ir.FunctionType(_VOID, arguments), name)
        self.b = ir.IRBuilder(function.append_basic_block())
        return function

    def _call(self, name: str, result: ir.Type, *values: ir.Value, **flags: Any) -> ir.Value:
        kind = ir.FunctionType(result, [value.type for value in values])
        function = self.module.globals.get(name) or ir.Function(self.module, kind, name)
        return self.b.call(function, values, **flags)

    def _at(self, base: ir.Value, index: ir.Value, element: ir.Type = _F32) -> ir.Value:
        return self.b.gep(base, [index], source_etype=element)

    def _min(self, left: ir.Value, right: ir.Value) -> ir.Value:
        return self._call("llvm.smin.i64", _I64, left, right)

    @contextmanager
    def _loop(self, start: ir.Value, stop: ir.Value, step: int) -> Iterator[ir.Value]:
        """A loop that runs at least once. Its body may open with further phi nodes."""
        b = self.b
        before, body, after = b.block, b.append_basic_block(), b.append_basic_block()
        b.branch(body)
        b.position_at_end(body)
        index = b.phi(_I64)
        index.add_incoming(start, before)
        yield index
        following = b.add(index, _i64(step))
        index.add_incoming(following, b.block)
        b.cbranch(b.icmp_signed("<", following, stop), body, after)
        b.position_at_end(after)

    def _entry(self, worker: ir.Function) -> None:
        function = self._begin("linear", [*_ARGUMENTS, _I64])
        x, weight, out, tokens, rows, columns, threads = function.args
        b = self.b
        slot, threads = b.alloca(self.arguments), b.trunc(threads, _I32)
        with self._loop(_i64(0), tokens, SWEEP) as token:
            inputs, outputs = self._at(x, b.mul(token, columns)), self._at(out, b.mul(token, rows))
            count = self._min(b.sub(tokens, token), _i64(SWEEP))
            packed = ir.Constant(self.arguments, ir.Undefined)
            for index, value in enumerate((inputs, weight, outputs, count, rows, columns)):
                packed = b.insert_value(packed, value, index)
            b.store(packed, slot)
            self._call("hybrid_spec_GOMP_parallel", _VOID, worker, slot, threads, _I32(0))
        b.ret_void()

    def _worker(self) -> ir.Function:
        function = self._begin("worker", [_PTR])
        b = self.b
        packed = b.load(function.args[0], typ=self.arguments)
        x, weight, out, tokens, rows, columns = (b.extract_value(packed, i) for i in range(6))
        thread, threads = (b.sext(self._call(f"hybrid_spec_{n}", _I32), _I64) for n in _OPENMP[1:])
        first, last = (
            b.mul(b.sdiv(b.mul(b.sdiv(rows, _i64(ROWS)), edge), threads), _i64(ROWS))
            for edge in (thread, b.add(thread, _i64(1)))
        )
        with b.if_then(
            b.or_(b.icmp_signed("==", first, last), b.icmp_signed("<", tokens, _i64(1)))
        ):
            b.ret_void()
        # Tiles share out the prefetching of the next rows, so that memory is busy all the time.
        tiles = b.sdiv(b.add(tokens, _i64(self.tile - 1)), _i64(self.tile))
        with self._loop(first, last, ROWS) as row, self._loop(_i64(0), columns, CHUNK) as column:
            width = self._min(b.sub(columns, column), _i64(CHUNK))
            weights = self._at(weight, b.add(b.mul(row, columns), column), self.element)
            ahead = b.add(b.mul(b.add(row, _i64(ROWS)), columns), b.mul(column, _i64(ROWS)))
            ahead = self._at(weight, ahead, self.element)
            pace = b.sdiv(b.add(_i64(ROWS * self.element_bytes * STRIDE - 1), tiles), tiles)
            share = b.mul(pace, b.sdiv(width, _i64(STRIDE)))
            with self._loop(_i64(0), tiles, 1) as tile:
                token = b.mul(tile, _i64(self.tile))
                inputs = self._at(x, b.add(b.mul(token, columns), column))
                outputs = self._at(out, b.add(b.mul(token, rows), row))
                prefetch = self._at(ahead, b.mul(tile, share), _I8)
                left = self._min(b.sub(tokens, token), _i64(self.tile))
                for count in range(1, self.tile + 1):
                    with b.if_then(b.icmp_signed("==", left, _i64(count))):
                        sums = self._tile(count, inputs, weights, columns, width, prefetch, pace)
                        self._store(sums, outputs, rows, b.icmp_signed(">", column, _i64(0)))
        b.ret_void()
        return function

    def _tile(
        self,
        count: int,
        inputs: ir.Value,
        weights: ir.Value,
        columns: ir.Value,
        width: ir.Value,
        prefetch: ir.Value,
        pace: ir.Value,
    ) -> list[list[ir.Value]]:
        """Lane-wise sums [count][ROWS] over `width` columns, prefetching `pace` bytes a turn."""
        b = self.b
        x_rows = [self._at(inputs, b.mul(columns, _i64(t))) for t in range(count)]
        w_rows = [self._at(weights, b.mul(columns, _i64(r)), self.element) for r in range(ROWS)]
        lines = ROWS * self.element_bytes * STRIDE // 64
        gap = b.sdiv(b.add(pace, _i64(lines - 1)), _i64(lines))
        before = b.block
        with self._loop(_i64(0), width, STRIDE) as column:
            cursor = b.phi(_PTR)
            carried = [[b.phi(self.vector) for _ in w_rows] for _ in x_rows]
            sums = [list(row) for row in carried]
            for line in range(lines):
                address = self._at(cursor, b.mul(gap, _i64(line)), _I8)
                self._call("llvm.prefetch.p0", _VOID, address, _I32(0), _I32(2), _I32(1))
            for offset in range(0, STRIDE, self.lanes):
                index = b.add(column, _i64(offset))
                xs = [b.load(self._at(row, index), typ=self.vector, align=4) for row in x_rows]
                for r, row in enumerate(w_rows):
                    w = self._weights(self._at(row, index, self.element))
                    for t, x in enumerate(xs):
                        name = f"llvm.fmuladd.v{self.lanes}f32"
                        sums[t][r] = self._call(name, self.vector, w, x, sums[t][r])
            cursor.add_incoming(prefetch, before)
            cursor.add_incoming(self._at(cursor, pace, _I8), b.block)
            for phis, totals in zip(carried, sums, strict=True):
                for phi, total in zip(phis, totals, strict=True):
                    phi.add_incoming(ir.Constant(self.vector, None), before)
                    phi.add_incoming(total, b.block)
        return sums

    def _weights(self, address: ir.Value) -> ir.Value:
        if self.element is _F32:
            return self.b.load(address, typ=self.vector, align=4)
        # A bfloat16 is the upper half of a float32.
        wide = ir.VectorType(_I32, self.lanes)
        halves = self.b.load(address, typ=ir.VectorType(_I16, self.lanes), align=2)
        shifted = self.b.shl(self.b.zext(halves, wide), ir.Constant(wide, [16] * self.lanes))
        return self.b.bitcast(shifted, self.vector)

    def _store(
        self, sums: list[list[ir.Value]], outputs: ir.Value, rows: ir.Value, add: ir.Value
    ) -> None:
        """Add up each sum's lanes and write them, on top of the earlier chunks' if `add`."""
        b = self.b
        kind = ir.VectorType(_F32, ROWS)
        for token, vectors in enumerate(sums):
            while len(vectors) > 1:
                vectors = [self._pair_sums(*vectors[i : i + 2]) for i in range(0, len(vectors), 2)]
            total = vectors[0]
            while (half := total.type.count // 2) >= ROWS:
                low, high = range(half), range(half, 2 * half)
                total = b.fadd(self._pick(total, total, low), self._pick(total, total, high))
            address = self._at(outputs, b.mul(rows, _i64(token)))
            earlier = b.select(add, b.load(address, typ=kind, align=4), ir.Constant(kind, None))
            b.store(b.fadd(total, earlier), address, align=4)

    def _pair_sums(self, left: ir.Value, right: ir.Value) -> ir.Value:
        """In each group of four lanes: the two pair sums of `left`, then those of `right`."""
        n = self.lanes
        even = [group + lane for group in range(0, n, 4) for lane in (0, 2, n, n + 2)]
        odd = [lane + 1 for lane in even]
        return self.b.fadd(self._pick(left, right, even), self._pick(left, right, odd))

    def _pick(self, left: ir.Value, right: ir.Value, lanes: range | list[int]) -> ir.Value:
        mask = ir.Constant(ir.VectorType(_I32, len(lanes)), list(lanes))
        return self.b.shuffle_vector(left, right, mask)
