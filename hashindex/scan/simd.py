"""64-byte vectors and raw memory as Numba values. All of the project's LLVM is here.

A kernel sees one vector width on every processor; LLVM splits it into the registers that there
are. Only `lookup`, the two dot products, `append_lanes` and `floats_from_halves` differ.
"""

import inspect
import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, models, register_model

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F32 = ir.FloatType()
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits of a float32
Builder: TypeAlias = ir.IRBuilder
Value: TypeAlias = Any


# Read from Numba's target, not the host: an instruction that the target lacks aborts the process.
_TRIPLE, _, _FEATURES = cpu_target.target_context.codegen().magic_tuple()
_ENABLED = set(_FEATURES.split(","))


def _instruction_set() -> str:
    if _TRIPLE.startswith(("aarch64", "arm64")):
        return "neon"
    if {"+avx512bw", "+avx512vl", "+f16c"} <= _ENABLED:
        return "avx512"
    return "avx2" if {"+avx2", "+f16c"} <= _ENABLED else "portable"


INSTRUCTIONS = _instruction_set()


class Vector(types.Type):
    def __init__(self, lane: ir.Type, count: int) -> None:
        self.llvm = ir.VectorType(lane, count)
        super().__init__(f"{lane}x{count}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, vector.llvm)


BYTES, SHORTS, INTS, FLOATS = Vector(I8, 64), Vector(I16, 32), Vector(I32, 16), Vector(F32, 16)
INT, FLOAT, VOID = types.int64, types.float32, types.void
SAME = None  # in a signature: whatever the caller passes; as the result, the first argument's type


def _operation(result: Any, *wanted: Any) -> Callable[[Callable[..., Value]], Any]:
    """Make a function of an IR builder and IR values callable from kernels."""

    def wrap(emit: Callable[..., Value]) -> Any:
        def resolve(context: Any, *given: Any) -> Any:
            arguments = [w or g for w, g in zip(wanted, given, strict=True)]
            return (result or given[0])(*arguments), lambda _, b, __, values: emit(b, *values)

        resolve.__signature__ = inspect.signature(emit)  # type: ignore[attr-defined]
        return intrinsic(resolve)

    return wrap


def _call(b: Builder, name: str, result: ir.Type, *values: Value) -> Value:
    kind = ir.FunctionType(result, [value.type for value in values])
    return b.call(cgutils.get_or_insert_function(b.module, kind, name), values)


def _lanes(b: Builder, x: Value, lanes: Iterable[int], y: Value = None) -> Value:
    order = list(lanes)
    return b.shuffle_vector(x, y or x, ir.Constant(ir.VectorType(I32, len(order)), order))


def _splat(b: Builder, x: Value, count: int = 16) -> Value:
    empty = ir.Constant(ir.VectorType(x.type, count), None)
    return _lanes(b, b.insert_element(empty, x, I32(0)), [0] * count)


def _all(x: Value, number: float) -> Value:
    return ir.Constant(x.type, [number] * x.type.count)


def _load(b: Builder, address: Value, lane: ir.Type, count: int) -> Value:
    return b.load(b.inttoptr(address, ir.VectorType(lane, count).as_pointer()), align=1)


def _store(b: Builder, address: Value, x: Value) -> None:
    b.store(x, b.inttoptr(address, x.type.as_pointer()), align=1)


def _by_register(b: Builder, name: str, result: Vector, parts: int, *values: Value) -> Value:
    """Apply a processor's instruction to each register-sized part, and join the results."""
    kind = ir.VectorType(result.llvm.element, result.llvm.count // parts)
    size = values[0].type.count // parts
    done = [
        _call(b, name, kind, *(_lanes(b, v, range(start, start + size)) for v in values))
        for start in range(0, parts * size, size)
    ]
    while len(done) > 1:
        pairs = zip(done[::2], done[1::2], strict=True)
        done = [_lanes(b, x, range(2 * x.type.count), y) for x, y in pairs]
    return done[0]


def _fold(b: Builder, x: Value, combine: Callable[[Value, Value], Value], down_to: int) -> Value:
    while (count := x.type.count) > down_to:
        x = combine(_lanes(b, x, range(count // 2)), _lanes(b, x, range(count // 2, count)))
    return x if down_to > 1 else b.extract_element(x, I32(0))


def _minimum(b: Builder, x: Value, y: Value) -> Value:
    return b.select(b.fcmp_ordered("<", x, y), x, y)


def _maximum(b: Builder, x: Value, y: Value) -> Value:
    return b.select(b.fcmp_ordered(">", x, y), x, y)


def _rounded(b: Builder, x: Value, lane: ir.Type) -> Value:
    return b.trunc(b.bitcast(b.fadd(x, _all(x, _ROUNDER)), INTS.llvm), ir.VectorType(lane, 16))


# Raw memory. An address is an int64.


def _pointer(kind: Any) -> Any:
    llvm = cpu_target.target_context.get_value_type(kind)
    return _operation(kind, INT)(lambda b, address: b.inttoptr(address, llvm))


def record(dtype: np.dtype) -> Any:
    """A kernel function that reads an address as a record of this type."""
    return _pointer(numba.from_dtype(dtype))


u8, i32, i64, f32 = (
    _pointer(types.CPointer(kind)) for kind in (types.uint8, types.int32, INT, FLOAT)
)
store = _operation(VOID, INT, SAME)(_store)
load_bytes = _operation(BYTES, INT)(lambda b, at: _load(b, at, I8, 64))
load_shorts = _operation(SHORTS, INT)(lambda b, at: _load(b, at, I16, 32))
load_ints = _operation(INTS, INT)(lambda b, at: _load(b, at, I32, 16))
load_floats = _operation(FLOATS, INT)(lambda b, at: _load(b, at, F32, 16))
shorts_from_int8 = _operation(SHORTS, INT)(lambda b, at: b.sext(_load(b, at, I8, 32), SHORTS.llvm))
shorts_from_uint8 = _operation(SHORTS, INT)(lambda b, at: b.zext(_load(b, at, I8, 32), SHORTS.llvm))
floats_from_int8 = _operation(FLOATS, INT)(
    lambda b, at: b.sitofp(_load(b, at, I8, 16), FLOATS.llvm)
)
floats_from_uint8 = _operation(FLOATS, INT)(
    lambda b, at: b.uitofp(_load(b, at, I8, 16), FLOATS.llvm)
)
store_as_shorts = _operation(VOID, INT, FLOATS)(lambda b, at, x: _store(b, at, _rounded(b, x, I16)))
store_as_bytes = _operation(VOID, INT, FLOATS)(lambda b, at, x: _store(b, at, _rounded(b, x, I8)))


@_operation(FLOATS, INT)
def floats_from_halves(b: Builder, address: Value) -> Value:
    if INSTRUCTIONS != "portable":
        return b.fpext(_load(b, address, ir.HalfType(), 16), FLOATS.llvm)
    # LLVM would call a runtime library that Numba does not link.
    bits = b.sext(_load(b, address, I16, 16), INTS.llvm)
    x = b.bitcast(b.and_(b.shl(bits, _all(bits, 13)), _all(bits, 0x8FFFE000)), FLOATS.llvm)
    return b.fmul(x, _all(x, 2.0**112))


@_operation(VOID, INT)
def prefetch(b: Builder, address: Value) -> None:
    """Into the second-level cache, which can wait on far more lines at once than the first."""
    pointer = b.inttoptr(address, I8.as_pointer())
    _call(b, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(2), I32(1))


@_operation(INT, INT)
def array_data(b: Builder, identity: Value) -> Value:
    """Where the values of the NumPy array with this `id` lie: C's PyArray_DATA."""
    return b.load(b.inttoptr(b.add(identity, I64(object.__basicsize__)), I64.as_pointer()))


# Arithmetic. Vectors of one type also take +, - and *.


class _Arithmetic(AbstractTemplate):
    def generic(self, arguments: Any, keywords: Any) -> Any:
        x, y = arguments if len(arguments) == 2 else (None, None)
        return x(x, x) if isinstance(x, Vector) and x == y else None


def _define(function: Any, instruction: str) -> None:
    infer_global(function)(_Arithmetic)
    lower_builtin(function, Vector, Vector)(
        lambda _, b, signature, values: getattr(
            b, "f" + instruction if signature.return_type == FLOATS else instruction
        )(*values)
    )


for _name in ("add", "sub", "mul"):
    _define(getattr(operator, _name), _name)
    _define(getattr(operator, "i" + _name), _name)

floats = _operation(FLOATS, FLOAT)(lambda b, x: _splat(b, x))
ints = _operation(INTS, types.int32)(lambda b, x: _splat(b, x))
shorts = _operation(SHORTS, types.int16)(lambda b, x: _splat(b, x, 32))
minimum = _operation(FLOATS, FLOATS, FLOATS)(_minimum)
maximum = _operation(FLOATS, FLOATS, FLOATS)(_maximum)
absolute = _operation(FLOATS, FLOATS)(lambda b, x: _call(b, "llvm.fabs.v16f32", x.type, x))
reciprocal = _operation(FLOATS, FLOATS)(lambda b, x: b.fdiv(_all(x, 1.0), x))
square_root = _operation(FLOATS, FLOATS)(lambda b, x: _call(b, "llvm.sqrt.v16f32", x.type, x))
multiply_add = _operation(FLOATS, FLOATS, FLOATS, FLOATS)(
    lambda b, x, y, z: _call(b, "llvm.fmuladd.v16f32", x.type, x, y, z)
)
total = _operation(FLOAT, FLOATS)(lambda b, x: _fold(b, x, b.fadd, 1))
smallest = _operation(FLOAT, FLOATS)(lambda b, x: _fold(b, x, lambda u, v: _minimum(b, u, v), 1))
largest = _operation(FLOAT, FLOATS)(lambda b, x: _fold(b, x, lambda u, v: _maximum(b, u, v), 1))
to_floats = _operation(FLOATS, INTS)(lambda b, x: b.sitofp(x, FLOATS.llvm))
as_floats = _operation(FLOATS, INTS)(lambda b, x: b.bitcast(x, FLOATS.llvm))
as_bytes = _operation(BYTES, INTS)(lambda b, x: b.bitcast(x, BYTES.llvm))
as_shorts = _operation(SHORTS, BYTES)(lambda b, x: b.bitcast(x, SHORTS.llvm))
plus_128 = _operation(BYTES, BYTES)(lambda b, x: b.xor(x, _all(x, 128)))
nearest_whole = _operation(FLOATS, FLOATS)(
    lambda b, x: b.fsub(b.fadd(x, _all(x, _ROUNDER)), _all(x, _ROUNDER))
)
low_nibbles = _operation(BYTES, BYTES)(lambda b, x: b.and_(x, _all(x, 15)))
float_bits = _operation(types.int32, FLOAT)(lambda b, x: b.bitcast(x, I32))
bits_float = _operation(FLOAT, types.int32)(lambda b, x: b.bitcast(x, F32))
count_ones = _operation(INT, INT)(lambda b, x: b.ctpop(x))
lowest_one = _operation(INT, INT)(lambda b, x: b.cttz(x, I1(0)))


def _shift(b: Builder, x: Value, bits: Value, instruction: Any) -> Value:
    return instruction(x, _splat(b, b.trunc(bits, x.type.element), x.type.count))


shift_left = _operation(SAME, SAME, INT)(lambda b, x, bits: _shift(b, x, bits, b.shl))
shift_right = _operation(SAME, SAME, INT)(lambda b, x, bits: _shift(b, x, bits, b.lshr))


@_operation(INTS, INT)
def count_from(b: Builder, first: Value) -> Value:
    return b.add(_splat(b, b.trunc(first, I32)), ir.Constant(INTS.llvm, list(range(16))))


@_operation(SAME, SAME, INT)
def first_lanes(b: Builder, x: Value, count: Value) -> Value:
    """The first `count` lanes, and zeros after them."""
    lanes = ir.Constant(ir.VectorType(I32, x.type.count), list(range(x.type.count)))
    limit = _splat(b, b.trunc(count, I32), x.type.count)
    return b.select(b.icmp_signed("<", lanes, limit), x, _all(x, 0))


@_operation(INT, FLOATS, FLOATS)
def at_most(b: Builder, x: Value, y: Value) -> Value:
    """One bit a lane, set where x <= y."""
    return b.zext(b.bitcast(b.fcmp_ordered("<=", x, y), I16), I64)


@_operation(INT, INT, INT)
def keys_below(b: Builder, address: Value, key: Value) -> Value:
    """One bit for each of eight int64s in memory, set where it is less than the key."""
    less = b.icmp_signed("<", _load(b, address, I64, 8), _splat(b, key, 8))
    return b.zext(b.bitcast(less, I8), I64)


@_operation(FLOATS, FLOATS, FLOATS, FLOATS)
def at_most_or(b: Builder, x: Value, limit: Value, otherwise: Value) -> Value:
    return b.select(b.fcmp_ordered("<=", x, limit), x, otherwise)


@_operation(FLOATS, INT, FLOATS, FLOATS)
def where_set(b: Builder, mask: Value, x: Value, otherwise: Value) -> Value:
    """x in the lanes whose bits are set."""
    bits = ir.Constant(INTS.llvm, [1 << lane for lane in range(16)])
    chosen = b.icmp_unsigned("==", b.and_(_splat(b, b.trunc(mask, I32)), bits), bits)
    return b.select(chosen, x, otherwise)


@_operation(FLOATS, FLOATS)
def rough_exp(b: Builder, x: Value) -> Value:
    """Within 4% for -80 < x < 80: the bits of a float are nearly linear in its logarithm."""
    bits = b.fadd(b.fmul(x, _all(x, 2**23 / np.log(2))), _all(x, 2**23 * (127 - 0.0573)))
    return b.bitcast(b.fptosi(bits, INTS.llvm), FLOATS.llvm)


@_operation(VOID, INT, INTS, INTS, INTS, INTS)
def store_totals(b: Builder, address: Value, w: Value, x: Value, y: Value, z: Value) -> None:
    """Store the four sums of four vectors."""

    def interleaved(u: Value, v: Value, first: list[int], second: list[int]) -> Value:
        one, other = ([at + i for at in range(0, 16, 4) for i in p] for p in (first, second))
        return b.add(_lanes(b, u, one, v), _lanes(b, u, other, v))

    pairs = [interleaved(u, v, [0, 16, 1, 17], [2, 18, 3, 19]) for u, v in ((w, x), (y, z))]
    fours = interleaved(pairs[0], pairs[1], [0, 1, 16, 17], [2, 3, 18, 19])
    _store(b, address, _fold(b, fours, b.add, 4))


@_operation(FLOATS, SHORTS, SHORTS)
def sum_quarters(b: Builder, x: Value, y: Value) -> Value:
    """Add up the four quarters of x, and of y: eight unsigned sums from each."""
    low, high = [*range(16), *range(32, 48)], [*range(16, 32), *range(48, 64)]
    halves = b.add(_lanes(b, x, low, y), _lanes(b, x, high, y))
    even, odd = [*range(8), *range(16, 24)], [*range(8, 16), *range(24, 32)]
    return b.uitofp(b.add(_lanes(b, halves, even), _lanes(b, halves, odd)), FLOATS.llvm)


@_operation(BYTES, BYTES, BYTES)
def lookup(b: Builder, tables: Value, nibbles: Value) -> Value:
    """Each byte picks from the 16-byte table that lies in its own quarter of the vector."""
    native = {
        "avx512": ("llvm.x86.avx512.pshuf.b.512", 1),
        "avx2": ("llvm.x86.avx2.pshuf.b", 2),
        "neon": ("llvm.aarch64.neon.tbl1.v16i8", 4),
    }
    if INSTRUCTIONS in native:
        name, parts = native[INSTRUCTIONS]
        return _by_register(b, name, BYTES, parts, tables, nibbles)
    found = _all(tables, 0)
    for value in range(16):
        entry = _lanes(b, tables, [lane // 16 * 16 + value for lane in range(64)])
        found = b.select(b.icmp_unsigned("==", nibbles, _all(nibbles, value)), entry, found)
    return found


def _add_pairs(b: Builder, x: Value) -> Value:
    return b.add(_lanes(b, x, range(0, x.type.count, 2)), _lanes(b, x, range(1, x.type.count, 2)))


def _dot_pairs(b: Builder, x: Value, y: Value) -> Value:
    """Products, added in pairs. Where there is VNNI, LLVM joins this with the sum that follows."""
    if INSTRUCTIONS == "avx512":
        return _by_register(b, "llvm.x86.avx512.pmaddw.d.512", INTS, 1, x, y)
    if INSTRUCTIONS == "avx2":
        return _by_register(b, "llvm.x86.avx2.pmadd.wd", INTS, 2, x, y)
    wide = ir.VectorType(I32, 32)
    return _add_pairs(b, b.mul(b.sext(x, wide), b.sext(y, wide)))


dot_pairs = _operation(INTS, SHORTS, SHORTS)(_dot_pairs)


@_operation(INTS, INTS, BYTES, BYTES)
def dot_quads(b: Builder, sums: Value, unsigned: Value, small: Value) -> Value:
    """Add products, four to a lane. `small` is signed and within 64 of 0, so nothing saturates."""
    parts = {"avx512": 1, "avx2": 2}.get(INSTRUCTIONS)
    if parts and ("+avx512vnni" if parts == 1 else "+avxvnni") in _ENABLED:
        words = (b.bitcast(x, INTS.llvm) for x in (unsigned, small))
        name = f"llvm.x86.avx512.vpdpbusd.{512 // parts}"
        return _by_register(b, name, INTS, parts, sums, *words)
    if parts:
        name = "llvm.x86.avx512.pmaddubs.w.512" if parts == 1 else "llvm.x86.avx2.pmadd.ub.sw"
        pairs = _by_register(b, name, SHORTS, parts, unsigned, small)
    else:
        wide = ir.VectorType(I16, 64)
        pairs = _add_pairs(b, b.mul(b.zext(unsigned, wide), b.sext(small, wide)))
    return b.add(sums, _dot_pairs(b, pairs, _all(pairs, 1)))


@_operation(INT, INT, INT, INT)
def append_lanes(b: Builder, address: Value, mask: Value, first: Value) -> Value:
    """Store `first` plus each set bit's number as int32s, and count them. May write all 16."""
    if INSTRUCTIONS == "avx512":
        numbers = b.add(_splat(b, b.trunc(first, I32)), ir.Constant(INTS.llvm, list(range(16))))
        chosen = b.bitcast(b.trunc(mask, I16), ir.VectorType(I1, 16))
        name = "llvm.x86.avx512.mask.compress.v16i32"
        _store(b, address, _call(b, name, INTS.llvm, numbers, numbers, chosen))
    else:
        left = cgutils.alloca_once_value(b, mask)
        with cgutils.for_range(b, b.ctpop(mask)) as loop:
            bits = b.load(left)
            number = b.trunc(b.add(first, b.cttz(bits, I1(1))), I32)
            _store(b, b.add(address, b.shl(loop.index, I64(2))), number)
            b.store(b.and_(bits, b.sub(bits, I64(1))), left)
    return b.ctpop(mask)
