"""From candidate rows to the k nearest: bound each from its int8 sketch, then measure the best.

A sketch is a table row (see `tables`) of the vector less its segment's centre, at unit length
first under cosine. Its bias field holds the sum of the squared int8 values, as an int32.
"""

import math
from typing import Any

import numpy as np

from hashindex.metrics import COSINE, IP
from hashindex.scan.compiling import inner
from hashindex.scan.distances import distance, dot, length
from hashindex.scan.masks import refused_weight
from hashindex.scan.packed import packed_products
from hashindex.scan.records import BIG, FLOAT32, INT8, UINT8
from hashindex.scan.select import FEW_KEYS, cutoff, find, key_score, make_key, pick, sort_keys
from hashindex.scan.simd import (
    at_most_or,
    f32,
    first_lanes,
    floats,
    i32,
    i64,
    load_floats,
    load_ints,
    maximum,
    multiply_add,
    prefetch,
    reciprocal,
    square_root,
    store,
    to_floats,
)
from hashindex.scan.tables import LINES_AHEAD, byte_products, fetch, products, quantise

LIKELY_ERROR = 0.7  # in steps: 2.4 standard deviations of rounding error along one direction
RIVALS = 64  # refused rows to measure, at most


@inner
def has_bounds(segment: Any) -> bool:
    bytes_ = segment.kind == UINT8 or segment.kind == INT8
    return segment.sketch != 0 or (bytes_ and segment.row_bytes * 255**2 < 2**31)


@inner
def lower_bounds(job: Any, work: Any, segment: Any, rows: int, count: int, error: float) -> None:
    """Fill work.lower with distances that the rows reach if rounding cost them `error` steps.

    Rows of bytes are their own sketches, with no centre and no rounding.
    """
    dim, sketched = job.dim, segment.sketch != 0
    centre = segment.centre if sketched else work.query
    weight = floats(-1.0 if sketched and job.metric != IP else 0.0)
    for at in range(0, 4 * dim, 64):
        shift = first_lanes(load_floats(centre + at), dim - at // 4)
        store(work.shifted + at, multiply_add(shift, weight, load_floats(work.query + at)))
    step = quantise(work.shifted, dim, work.shorts, sketched or work.are_packed != 0)
    size = length(work.shifted, FLOAT32, dim, work.shifted, 0.0)
    if work.are_packed:
        packed_products(work, segment, dim, count, work.shorts)
    elif sketched:
        products(work, segment.sketch, segment.sketch_bytes, dim, rows, count, work.shorts)
    else:
        byte_products(work, segment.vectors, dim, segment.kind == INT8, rows, count, work.shorts)
    inverse = 1 / max(size, 1e-30)  # lengths are taken relative to this, to stay within float32
    base = -dot(centre, FLOAT32, dim, work.query) if sketched and job.metric == IP else 0.0
    rounding = error if sketched else 0.0
    for at in range(0, 4 * count, 64):
        spread = square_root(to_floats(load_ints(work.biases + at)))
        if sketched:
            steps = load_floats(work.scales + at)
        else:
            steps = (
                reciprocal(maximum(spread, floats(1.0))) if job.metric == COSINE else floats(1.0)
            )
        along = to_floats(load_ints(work.dots + at)) * floats(step * inverse) * steps
        spread *= steps
        # The query's own rounding, and float32's, move `along` by up to this much.
        along = multiply_add(spread, floats(error * step * inverse + 1e-6), along)
        if job.metric == IP:
            lower = floats(base - 1e-6 * abs(base))
            lower -= multiply_add(steps, floats(rounding), along) * floats(size)
        else:
            spread *= floats(inverse)
            square = multiply_add(spread, spread, floats((size * inverse) ** 2 - 1e-6))
            square = multiply_add(along, floats(-2 * inverse), square)
            lower = square_root(maximum(square, floats(0.0))) * floats(1 / inverse)
            lower = at_most_or(lower, floats(BIG / 4), floats(0.0))  # overflow bounds nothing
            lower = multiply_add(steps, floats(-rounding), lower)
            if job.metric == COSINE:
                lower = maximum(lower - floats(3e-7), floats(0.0))
                lower = lower * lower * floats(0.5)
        store(work.lower + at, lower)
    store(work.lower + 4 * count, floats(BIG))


@inner
def add_rival(work: Any, value: float, weight: float) -> None:
    f32(work.rivals)[work.rival_count] = value
    f32(work.weights)[work.rival_count] = weight
    work.rival_count += 1


@inner
def trim(job: Any, work: Any) -> None:
    """Sort the rows found, keep k of them, and tighten the bound."""
    if work.found > work.settled:
        sort_keys(work.top, work.found, work.sorted)
        work.top, work.sorted = work.sorted, work.top
        work.found = work.settled = min(work.found, job.k)
    if work.found == job.k:
        work.bound = key_score(i64(work.top)[job.k - 1])


@inner
def measure(job: Any, work: Any, segment: Any, rows: int, count: int) -> None:
    """Offer the listed rows to the result, at their true distances."""
    listed, size, vectors = i32(rows), segment.row_bytes, segment.vectors
    ahead = 1 + 64 * LINES_AHEAD // size
    for i in range(min(ahead, count)):
        fetch(vectors + listed[i] * size, size)
    for i in range(count):
        if i + ahead < count:
            fetch(vectors + listed[i + ahead] * size, size)
        row = segment.first + listed[i]
        value = np.float32(distance(job, work, segment, listed[i]))
        if work.excluded_count and find(work.excluded, work.excluded_count, row) >= 0:
            add_rival(work, value, 1.0 - job.hide)
            continue
        i64(work.top)[work.found] = make_key(value, row)
        work.found += value <= work.bound
        if work.found >= 2 * job.k + 12:
            trim(job, work)
    if work.settled < job.k or job.k <= FEW_KEYS:
        trim(job, work)
    if segment.ids and work.found <= FEW_KEYS:
        for i in range(work.found):
            prefetch(segment.ids + 8 * ((i64(work.top)[i] & 0xFFFFFFFF) - segment.first))


@inner
def rerank(job: Any, work: Any, segment: Any, count: int, certain: bool) -> None:
    """Offer the rows in work.rows to the result. With `certain`, no near one can be passed over."""
    work.reranked += count
    # Bounding rows of bytes reads as much as measuring them, so it must rule most of them out.
    if not has_bounds(segment) or count <= (job.k - work.found) * (1 if segment.sketch else 3):
        measure(job, work, segment, work.rows, count)
        return
    error = 0.51 * math.sqrt(job.dim) if certain else LIKELY_ERROR
    lower_bounds(job, work, segment, work.rows, count, error)
    picks, vectors, limit = i32(work.picks), (count + 15) >> 4, work.bound
    chosen = pick(work.lower, vectors, limit, work.picks) if limit < BIG else count
    for last in (chosen <= job.k and limit < BIG, True):
        if not last:  # the likeliest go first, to set the bound that the others must beat
            limit = min(cutoff(work, work.lower, vectors, job.k), limit)
            chosen = pick(work.lower, vectors, limit, work.picks)
        for i in range(chosen):
            f32(work.lower)[picks[i]] = BIG
            picks[i] = i32(work.rows)[picks[i]]
        if chosen:
            measure(job, work, segment, work.picks, chosen)
        if last:
            return
        chosen = pick(work.lower, vectors, work.bound, work.picks)


@inner
def note_rivals(job: Any, work: Any, segment: Any, count: int) -> None:
    """Record how near the filtered-out candidates in work.refused are, from a sample of them."""
    rows, stride = i32(work.refused), 1 + count // RIVALS
    weight = stride * refused_weight(work, segment) if segment.masks else stride
    count //= stride
    for i in range(count):
        rows[i] = rows[i * stride]
    bounded = has_bounds(segment)
    if bounded:
        lower_bounds(job, work, segment, work.refused, count, 0.0)
    for i in range(count):
        value = f32(work.lower)[i] if bounded else distance(job, work, segment, rows[i])
        add_rival(work, value, weight)
