"""Rows of bytes, laid out afresh for the many queries of an exact search.

Each run of 64 rows is stored four values at a time, so that a lane sums one row's products and
nothing is left to add up across lanes. Values are unsigned: signed ones have 128 added.
"""

from typing import Any

import numpy as np

from hashindex.scan.compiling import inner
from hashindex.scan.records import INT8, PACKED_BYTES
from hashindex.scan.simd import as_bytes, dot_quads, f32, i32, ints, load_bytes, shift_left, store
from hashindex.scan.tables import byte_products, next_four, products


@inner
def is_signed(segment: Any) -> bool:
    return segment.sketch != 0 or segment.kind == INT8


@inner
def pack_rows(work: Any, segment: Any, dim: int, count: int) -> bool:
    """Pack those in work.rows, if there is room. Their work.scales and work.biases are filled as
    `products` or `byte_products` would, once for all queries.
    """
    quads, flip = (dim + 3) >> 2, 0x80808080 * is_signed(segment)
    if 4 * quads * ((count + 63) & ~63) > PACKED_BYTES:
        return False
    table, size = segment.vectors, segment.row_bytes
    if segment.sketch:
        table, size = segment.sketch, segment.sketch_bytes
        products(work, table, size, 0, work.rows, count, work.shorts)
    else:
        byte_products(work, table, size, segment.kind == INT8, work.rows, count, work.shorts)
    for i in range(0, count, 4):  # several rows at a time, to write to fewer cache lines
        a, b, c, d = next_four(work, table, size, work.rows, count, i)
        out = work.packed + 4 * (quads * (i & ~63) + (i & 63))
        for quad in range(quads):
            four = i32(out + 256 * quad)
            four[0], four[1] = i32(a)[quad] ^ flip, i32(b)[quad] ^ flip
            four[2], four[3] = i32(c)[quad] ^ flip, i32(d)[quad] ^ flip
    return True


@inner
def packed_products(work: Any, segment: Any, dim: int, count: int, query: int) -> None:
    """Fill work.dots for the packed rows. The query is in digits."""
    at, excess = work.packed, ints(128 * is_signed(segment) * np.int64(f32(query)[0]))
    for out in range(work.dots, work.dots + 4 * count, 256):
        w = x = y = z = ww = xx = yy = zz = ints(0)
        for j in range(0, dim, 4):
            digits = i32(query + 64 + j + (j & ~63))
            high, low = as_bytes(ints(digits[0])), as_bytes(ints(digits[16]))
            one, two = load_bytes(at), load_bytes(at + 64)
            w, ww = dot_quads(w, one, low), dot_quads(ww, one, high)
            x, xx = dot_quads(x, two, low), dot_quads(xx, two, high)
            one, two = load_bytes(at + 128), load_bytes(at + 192)
            y, yy = dot_quads(y, one, low), dot_quads(yy, one, high)
            z, zz = dot_quads(z, two, low), dot_quads(zz, two, high)
            at += 256
        store(out, w + shift_left(ww, 7) - excess)
        store(out + 64, x + shift_left(xx, 7) - excess)
        store(out + 128, y + shift_left(yy, 7) - excess)
        store(out + 192, z + shift_left(zz, 7) - excess)
