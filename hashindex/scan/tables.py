"""Tables of int8 rows, and their products with a query.

A row is `width` int8 values, zeros up to a multiple of 16 bytes, and as its last eight bytes two
float32s: the step that one unit stands for, and a bias. The projection, the router, the bucket
centres and the sketches of the vectors are all such tables.
"""

from typing import Any

import numpy as np

from hashindex.scan.compiling import inner
from hashindex.scan.simd import (
    absolute,
    dot_pairs,
    f32,
    floats,
    i32,
    ints,
    largest,
    load_floats,
    load_ints,
    load_shorts,
    maximum,
    multiply_add,
    prefetch,
    shorts_from_int8,
    store,
    store_as_shorts,
    store_totals,
    to_floats,
)
from hashindex.storage.memory import allocate

LINES_AHEAD = 64  # cache lines to keep on their way from memory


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
def quantise(values: int, width: int, out: int) -> float:
    """Round floats, zero up to a multiple of 32, to int16s; returns the step."""
    padded = (width + 31) & ~31
    peaks = floats(1e-30)
    for j in range(0, padded, 16):
        peaks = maximum(absolute(load_floats(values + 4 * j)), peaks)
    step = largest(peaks) / min(32000.0, 2.0**24 / padded)  # a product with a row fits int32
    inverse = floats(1 / step)
    for j in range(0, padded, 16):
        store_as_shorts(out + 2 * j, load_floats(values + 4 * j) * inverse)
    return step


@inner
def fetch(address: int, size: int) -> None:
    for line in range(address & ~63, address + size, 64):
        prefetch(line)


@inner
def products(
    work: Any, table: int, size: int, width: int, rows: int, count: int, query: int
) -> None:
    """Fill work.dots, work.scales and work.biases for the listed rows of a table."""
    listed, last = i32(rows), count - 1
    scales, offsets, dots = f32(work.scales), f32(work.biases), work.dots
    # Rows in sequence are left to the processor's own prefetching.
    ahead = 0 if rows == work.counting else 4 + 64 * LINES_AHEAD // size
    for i in range(min(ahead, count)):
        fetch(table + listed[i] * size, size)
    for i in range(0, count, 4):
        if ahead:
            for j in range(i + ahead, min(i + ahead + 4, count)):
                fetch(table + listed[j] * size, size)
        a, b = table + listed[i] * size, table + listed[min(i + 1, last)] * size
        c, d = table + listed[min(i + 2, last)] * size, table + listed[min(i + 3, last)] * size
        w = x = y = z = ints(0)
        for j in range(0, width, 32):
            part = load_shorts(query + 2 * j)
            w += dot_pairs(shorts_from_int8(a + j), part)
            x += dot_pairs(shorts_from_int8(b + j), part)
            y += dot_pairs(shorts_from_int8(c + j), part)
            z += dot_pairs(shorts_from_int8(d + j), part)
        store_totals(dots + 4 * i, w, x, y, z)
        scales[i], offsets[i] = f32(a + size)[-2], f32(a + size)[-1]
        scales[i + 1], offsets[i + 1] = f32(b + size)[-2], f32(b + size)[-1]
        scales[i + 2], offsets[i + 2] = f32(c + size)[-2], f32(c + size)[-1]
        scales[i + 3], offsets[i + 3] = f32(d + size)[-2], f32(d + size)[-1]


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
    store(out + 4 * count + 64, floats(padding))
