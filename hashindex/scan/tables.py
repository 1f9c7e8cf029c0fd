"""Tables of int8 rows, and their products with a query.

A row is `width` int8 values, zeros up to a multiple of 16 bytes, and as its last eight bytes two
float32s: the step that one unit stands for, and a bias. The projection, the router, the bucket
centres and the sketches of the vectors are all such tables.
"""

from typing import Any

import numpy as np

from hashindex.scan.compiling import inlined, inner
from hashindex.scan.simd import (
    absolute,
    dot_pairs,
    dot_quads,
    f32,
    first_lanes,
    floats,
    i32,
    ints,
    largest,
    load_bytes,
    load_floats,
    load_ints,
    load_shorts,
    maximum,
    multiply_add,
    nearest_whole,
    plus_128,
    prefetch,
    shift_left,
    shorts_from_int8,
    shorts_from_uint8,
    store,
    store_as_bytes,
    store_as_shorts,
    store_totals,
    to_floats,
    total,
)
from hashindex.storage.memory import allocate

LINES_AHEAD = 160  # cache lines to keep on their way from memory


def row_bytes(width: int) -> int:
    return (width + 8 + 15) // 16 * 16


def make_table(weights: np.ndarray, bias: Any = 0) -> np.ndarray:
    table = allocate((len(weights), row_bytes(weights.shape[1])), np.int8)
    fill_table(table, weights)
    biases(table)[:] = bias
    return table


def fill_table(table: np.ndarray, weights: np.ndarray) -> None:
    peak = np.maximum(weights.max(axis=1), -weights.min(axis=1))
    step = steps(table)
    step[:] = np.maximum(peak / 127, 1e-37)
    scaled = weights / step[:, None]
    table[:, : weights.shape[1]] = np.rint(scaled, out=scaled)


def steps(table: np.ndarray) -> np.ndarray:
    return table.view(np.float32)[:, -2]


def biases(table: np.ndarray) -> np.ndarray:
    return table.view(np.float32)[:, -1]


def weights(table: np.ndarray, width: int) -> np.ndarray:
    return table[:, :width] * steps(table)[:, None]


@inner
def quantise(values: int, width: int, out: int, in_digits: bool) -> float:
    """Round floats to 14-bit integers, padded with zeros; returns the step.

    They are stored as int16s, or `in_digits`: after a line that holds their sum, each 64 values
    are a line of bytes that count 128 and a line of bytes that count 1.
    """
    padded, peaks = (width + 63) & ~63, floats(1e-30)
    for j in range(0, width, 16):
        peaks = maximum(absolute(load_floats(values + 4 * j)), peaks)
    step = largest(peaks) / min(8100.0, 2.0**23 / padded)  # a product with a row fits int32
    inverse, sums = floats(1 / step), floats(0.0)
    for j in range(0, padded, 16):
        whole = nearest_whole(first_lanes(load_floats(values + 4 * j), width - j) * inverse)
        if in_digits:
            high, at = nearest_whole(whole * floats(1 / 128)), out + 64 + j + (j & ~63)
            store_as_bytes(at, high)
            store_as_bytes(at + 64, multiply_add(high, floats(-128.0), whole))
            sums += whole
        else:
            store_as_shorts(out + 2 * j, whole)
    if in_digits:
        f32(out)[0] = total(sums)
    return step


@inner
def fetch(address: int, size: int) -> None:
    for line in range(address & ~63, address + size, 64):
        prefetch(line)


@inlined
def next_four(work: Any, table: int, size: int, rows: int, count: int, i: int) -> tuple[int, ...]:
    """The addresses of the listed rows from the i-th, with later ones sent for meanwhile."""
    listed, last = i32(rows), count - 1
    if rows != work.counting and not work.in_sequence:  # the processor foresees those itself
        ahead = 4 + 64 * LINES_AHEAD // size
        for j in range(i + ahead if i else 0, min(i + ahead + 4, count)):
            fetch(table + listed[j] * size, size)
    a, b = table + listed[i] * size, table + listed[min(i + 1, last)] * size
    return a, b, table + listed[min(i + 2, last)] * size, table + listed[min(i + 3, last)] * size


@inner
def products(
    work: Any, table: int, size: int, width: int, rows: int, count: int, query: int
) -> None:
    """Fill work.dots, work.scales and work.biases for the listed rows of a table."""
    scales, offsets, dots = f32(work.scales), f32(work.biases), work.dots
    following = 4 * size if rows == work.counting else 0
    excess = ints(8 * np.int64(f32(query)[0]))  # a lane's share of what the added 128s bring
    for i in range(0, count, 4):
        a, b, c, d = next_four(work, table, size, rows, count, i)
        w = x = y = z = ww = xx = yy = zz = ints(0)
        for j in range(0, width, 64):
            for row in (a, b, c, d):
                prefetch(row + j + following)
            high, low = load_bytes(query + 64 + 2 * j), load_bytes(query + 128 + 2 * j)
            one, two = plus_128(load_bytes(a + j)), plus_128(load_bytes(b + j))
            w, ww = dot_quads(w, one, low), dot_quads(ww, one, high)
            x, xx = dot_quads(x, two, low), dot_quads(xx, two, high)
            one, two = plus_128(load_bytes(c + j)), plus_128(load_bytes(d + j))
            y, yy = dot_quads(y, one, low), dot_quads(yy, one, high)
            z, zz = dot_quads(z, two, low), dot_quads(zz, two, high)
        w, x = w + shift_left(ww, 7) - excess, x + shift_left(xx, 7) - excess
        y, z = y + shift_left(yy, 7) - excess, z + shift_left(zz, 7) - excess
        store_totals(dots + 4 * i, w, x, y, z)
        scales[i], offsets[i] = f32(a + size)[-2], f32(a + size)[-1]
        scales[i + 1], offsets[i + 1] = f32(b + size)[-2], f32(b + size)[-1]
        scales[i + 2], offsets[i + 2] = f32(c + size)[-2], f32(c + size)[-1]
        scales[i + 3], offsets[i + 3] = f32(d + size)[-2], f32(d + size)[-1]


@inner
def widen(address: int, signed: bool) -> Any:
    return shorts_from_int8(address) if signed else shorts_from_uint8(address)


@inner
def byte_products(
    work: Any, table: int, size: int, signed: bool, rows: int, count: int, query: int
) -> None:
    """As `products`, for rows of bare bytes. work.biases gets their sums of squares, as int32s."""
    for i in range(0, count, 4):
        a, b, c, d = next_four(work, table, size, rows, count, i)
        w = x = y = z = ww = xx = yy = zz = ints(0)
        for j in range(0, size, 32):
            part, left = load_shorts(query + 2 * j), size - j
            one, two = (
                first_lanes(widen(a + j, signed), left),
                first_lanes(widen(b + j, signed), left),
            )
            w, ww = w + dot_pairs(one, part), ww + dot_pairs(one, one)
            x, xx = x + dot_pairs(two, part), xx + dot_pairs(two, two)
            one, two = (
                first_lanes(widen(c + j, signed), left),
                first_lanes(widen(d + j, signed), left),
            )
            y, yy = y + dot_pairs(one, part), yy + dot_pairs(one, one)
            z, zz = z + dot_pairs(two, part), zz + dot_pairs(two, two)
        store_totals(work.dots + 4 * i, w, x, y, z)
        store_totals(work.biases + 4 * i, ww, xx, yy, zz)


@inner
def affine(work: Any, count: int, step: float, out: int, padding: float) -> None:
    """Turn the last `products` into weights . query + bias, and pad the result."""
    for at in range(0, 4 * count, 64):
        dots = to_floats(load_ints(work.dots + at)) * floats(step)
        store(
            out + at,
            multiply_add(dots, load_floats(work.scales + at), load_floats(work.biases + at)),
        )
    store(out + 4 * count, floats(padding))
