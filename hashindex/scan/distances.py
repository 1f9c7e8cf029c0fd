"""The true distance from the query in hand to a stored row."""

import math
from typing import Any

from hashindex.limits import VALUE
from hashindex.metrics import COSINE, IP
from hashindex.scan.compiling import inlined, inner
from hashindex.scan.records import FLOAT16, FLOAT32, SKETCH, UINT8
from hashindex.scan.simd import (
    absolute,
    at_most,
    f32,
    first_lanes,
    floats,
    floats_from_halves,
    floats_from_int8,
    floats_from_uint8,
    load_floats,
    multiply_add,
    store,
    total,
)

UNDERFLOW = 1e-24  # a float32 sum of squares below this may have lost its terms
NO_LENGTH = 1e-36  # a shorter vector has no direction


@inlined
def load(row: int, kind: int, j: int) -> Any:
    if kind == FLOAT32:
        return load_floats(row + 4 * j)
    if kind == UINT8:
        return floats_from_uint8(row + j)
    if kind == FLOAT16:
        return floats_from_halves(row + 2 * j)
    return floats_from_int8(row + j)


@inlined
def dot_and_square(row: int, kind: int, dim: int, other: int) -> tuple[float, float]:
    """The row's product with a zero-padded float32 vector, and with itself."""
    x = y = xx = yy = floats(0.0)
    last = (dim - 1) & ~15
    for j in range(0, last, 16):
        values = load(row, kind, j)
        # Sums in turn hide the latency of one.
        x, y = y, multiply_add(values, load_floats(other + 4 * j), x)
        xx, yy = yy, multiply_add(values, values, xx)
    values = first_lanes(load(row, kind, last), dim - last)
    x = multiply_add(values, load_floats(other + 4 * last), x)
    return total(x + y), total(multiply_add(values, values, xx) + yy)


@inlined
def dot(row: int, kind: int, dim: int, other: int) -> float:
    return dot_and_square(row, kind, dim, other)[0]


@inlined
def square_sum(row: int, kind: int, dim: int, factor: float, shift: int, weight: float) -> float:
    """The squared length of row * factor + shift * weight."""
    factors, weights = floats(factor), floats(weight)
    w = x = y = z = floats(0.0)
    last = (dim - 1) & ~15
    for j in range(0, last, 16):
        gap = multiply_add(load(row, kind, j), factors, load_floats(shift + 4 * j) * weights)
        w, x, y, z = x, y, z, multiply_add(gap, gap, w)
    gap = multiply_add(load(row, kind, last), factors, load_floats(shift + 4 * last) * weights)
    gap = first_lanes(gap, dim - last)
    return total((multiply_add(gap, gap, w) + x) + (y + z))


@inlined
def length(row: int, kind: int, dim: int, shift: int, weight: float) -> float:
    """The length of row + shift * weight, however small."""
    square = square_sum(row, kind, dim, 1.0, shift, weight)
    if square >= UNDERFLOW:
        return math.sqrt(square)
    # Powers of two scale exactly; values large enough to overflow here have cancelled.
    boosted = square_sum(row, kind, dim, 2.0**70, shift, weight * 2.0**70)
    return math.sqrt(boosted) * 2.0**-70


@inner
def take_query(job: Any, work: Any, query: int) -> bool:
    """Copy a query into work.query, at unit length under cosine. False if it is not finite."""
    dim, fine = job.dim, 0xFFFF
    store(work.query + 4 * (dim & ~15), floats(0.0))
    for j in range(0, dim & ~15, 16):
        store(work.query + 4 * j, load_floats(query + 4 * j))
    for j in range(dim & ~15, dim):
        f32(work.query)[j] = f32(query)[j]
    for at in range(0, 4 * dim, 64):
        fine &= at_most(absolute(load_floats(work.query + at)), floats(VALUE))
    if job.metric == COSINE or job.metric == IP:
        work.length = length(work.query, FLOAT32, dim, work.query, 0.0)
    if job.metric == COSINE:
        inverse = floats(1 / work.length if work.length > NO_LENGTH else 0.0)
        for at in range(0, 4 * dim, 64):
            store(work.query + at, load_floats(work.query + at) * inverse)
    return fine == 0xFFFF


@inner
def distance(job: Any, work: Any, segment: Any, number: int) -> float:
    row, kind, dim = segment.vectors + number * segment.row_bytes, segment.kind, job.dim
    if kind == SKETCH:
        step = floats(f32(row + segment.row_bytes)[-2])
        for j in range(0, dim, 16):
            values = floats_from_int8(row + j) * step + load_floats(segment.centre + 4 * j)
            store(work.decoded + 4 * j, values)
        if job.metric == COSINE and f32(segment.lengths)[number] == 0:
            return 1.0
        row, kind = work.decoded, FLOAT32
    # Written out, so that the commonest types get loops with no choice left in them.
    if kind == FLOAT32:
        return compare(job, work, row, FLOAT32)
    return compare(job, work, row, UINT8) if kind == UINT8 else compare(job, work, row, kind)


@inlined
def compare(job: Any, work: Any, row: int, kind: int) -> float:
    dim = job.dim
    if job.metric == IP:
        return -dot(row, kind, dim, work.query)
    if job.metric == COSINE:
        product, square = dot_and_square(row, kind, dim, work.query)
        if square >= UNDERFLOW and product < 0.98 * math.sqrt(square):
            return min(1 - product / math.sqrt(square), 2.0)
        size = length(row, kind, dim, work.query, 0.0)
        if min(size, work.length) <= NO_LENGTH:
            return 1.0
        # Half the squared gap between unit vectors keeps its digits where 1 - cosine has none.
        return 0.5 * square_sum(row, kind, dim, 1 / size, work.query, -1.0)
    return length(row, kind, dim, work.query, -1.0)
