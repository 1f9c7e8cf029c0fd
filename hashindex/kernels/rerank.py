"""From candidate rows to the k nearest: bound each from its SQ8 code, then measure the best.

An SQ8 code is a table row (see tables.py) of the vector less its segment's centre, at unit length
first under cosine. In place of a bias it holds the sum of its squared values, as an int32.
"""

import math

from hashindex.core.constants import COSINE, IP
from hashindex.kernels import select, tables
from hashindex.kernels.bits import count_listed, count_packed
from hashindex.kernels.distances import distance, dot, norm
from hashindex.kernels.language import Ptr, i32, inlined, kernel
from hashindex.kernels.masks import weigh_reject
from hashindex.kernels.packed import multiply_packed
from hashindex.kernels.records import BIG, BITS, FLOAT32, INT8, UINT8, Job, SegmentView
from hashindex.kernels.scratch import Scratch
from hashindex.kernels.self_check import note_errors
from hashindex.kernels.simd import (
    as_u8,
    at_most_or,
    first_lanes,
    floats,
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

LIKELY_ERROR = 0.7  # in steps: 2.4 standard deviations of rounding error along one direction
MAX_MEASURED_REJECTS = 64


@kernel
def has_bounds(segment: SegmentView) -> bool:
    """Rows of bytes serve as their own SQ8 codes, with no centre and no rounding. The bounds of
    rows of bits are their true distances.
    """
    if segment.kind == BITS:
        return True
    are_bytes = segment.kind == UINT8 or segment.kind == INT8
    return bool(segment.sq8) or (are_bytes and segment.row_bytes * 255**2 < 2**31)


@kernel
def multiply_codes(
    scratch: Scratch, segment: SegmentView, dim: int, rows: Ptr[i32], count: int
) -> float:
    """Fill scratch.dots, scratch.squares and, for SQ8, scratch.steps. Returns the query's step."""
    if not (segment.sq8 or scratch.is_packed):
        step = tables.quantize_to_shorts(scratch.centred, dim, scratch.centred_shorts)
        tables.multiply_byte_rows(scratch, segment.vectors, dim, segment.kind == INT8, rows, count)
        return step
    digits = scratch.centred_digits
    tables.quantize_to_digits(scratch.centred, dim, digits)
    if scratch.is_packed:
        multiply_packed(scratch, segment, dim, count)
    else:
        table, size = segment.sq8, segment.sq8_bytes
        tables.multiply_rows(scratch, table, size, dim, rows, count, digits, scratch.squares)
    return digits.step


@kernel
def bound_distances(
    job: Job, scratch: Scratch, segment: SegmentView, rows: Ptr[i32], count: int, error: float
) -> None:
    """Fill scratch.distance_bounds with how near the rows may be if rounding cost `error` steps."""
    if segment.kind == BITS:
        if scratch.is_packed:
            count_packed(scratch, segment.row_bytes, count, scratch.distance_bounds)
        else:
            count_listed(scratch, segment, rows, count, scratch.distance_bounds)
        store(scratch.distance_bounds + count, floats(BIG))
        return
    dim, metric, rounded, query = job.dim, job.metric, bool(segment.sq8), scratch.query
    centre = segment.centre if rounded else query
    weight = floats(-1.0 if rounded and metric != IP else 0.0)
    for j in range(0, dim, 16):
        shift = first_lanes(load_floats(centre + j), dim - j)
        store(scratch.centred + j, multiply_add(shift, weight, load_floats(query + j)))
    size = norm(scratch.centred, dim)
    step = multiply_codes(scratch, segment, dim, rows, count)
    inverse = 1 / max(size, 1e-30)  # lengths are taken relative to this, to stay within float32
    base = -dot(as_u8(centre), FLOAT32, dim, query) if rounded and metric == IP else 0.0
    rounding = error if rounded else 0.0
    for i in range(0, count, 16):
        lengths = square_root(to_floats(load_ints(scratch.squares + i)))
        if rounded:
            steps = load_floats(scratch.steps + i)
        else:
            steps = reciprocal(maximum(lengths, floats(1.0))) if metric == COSINE else floats(1.0)
        along = to_floats(load_ints(scratch.dots + i)) * floats(step * inverse) * steps
        lengths *= steps
        # The query's own rounding, and float32's, move `along` by up to this much.
        along = multiply_add(lengths, floats(error * step * inverse + 1e-6), along)
        if metric == IP:
            lower = floats(base - 1e-6 * abs(base))
            lower -= multiply_add(steps, floats(rounding), along) * floats(size)
        else:
            lengths *= floats(inverse)
            square = multiply_add(
                lengths, lengths, floats((size * inverse) * (size * inverse) - 1e-6)
            )
            square = multiply_add(along, floats(-2 * inverse), square)
            lower = square_root(maximum(square, floats(0.0))) * floats(1 / inverse)
            lower = at_most_or(lower, floats(BIG / 4), floats(0.0))  # overflow bounds nothing
            lower = multiply_add(steps, floats(-rounding), lower)
            if metric == COSINE:
                lower = maximum(lower - floats(3e-7), floats(0.0))
                lower = lower * lower * floats(0.5)
        store(scratch.distance_bounds + i, lower)
    store(scratch.distance_bounds + count, floats(BIG))


@kernel
def note_reject(scratch: Scratch, value: float, weight: float) -> None:
    scratch.reject_distances[scratch.reject_distance_count] = value
    scratch.reject_weights[scratch.reject_distance_count] = weight
    scratch.reject_distance_count += 1


@inlined
def reject_excluded(job: Job, scratch: Scratch, row: int, value: float) -> bool:
    """Whether the query excludes this row. If so, it is noted as a reject at this distance."""
    if select.find(scratch.excluded, scratch.excluded_count, row) < 0:
        return False
    note_reject(scratch, value, 0.0 if job.leave_out else 1.0)
    return True


@kernel
def keep_best(job: Job, scratch: Scratch) -> None:
    """Sort the rows found, keep k of them, and tighten the bound."""
    if scratch.found > scratch.sorted_count:
        select.sort_keys(scratch.top, scratch.found, scratch.next_top)
        scratch.top, scratch.next_top = scratch.next_top, scratch.top
        scratch.found = scratch.sorted_count = min(scratch.found, job.k)
    if scratch.found == job.k:
        scratch.bound = select.key_score(scratch.top[job.k - 1])


@kernel
def measure(job: Job, scratch: Scratch, segment: SegmentView, rows: Ptr[i32], count: int) -> None:
    """Offer the listed rows to the result, at their true distances."""
    size, vectors = segment.row_bytes, segment.vectors
    ahead = 1 + 64 * tables.LINES_AHEAD // size
    for i in range(min(ahead, count)):
        tables.prefetch_bytes(vectors + rows[i] * size, size)
    for i in range(count):
        if i + ahead < count:
            tables.prefetch_bytes(vectors + rows[i + ahead] * size, size)
        row, value = segment.first + rows[i], distance(job, scratch, segment, rows[i])
        scratch.measured[i] = value
        if reject_excluded(job, scratch, row, value):
            continue
        scratch.top[scratch.found] = select.make_key(value, row)
        scratch.found += value <= scratch.bound
        if scratch.found >= 2 * job.k + 12:
            keep_best(job, scratch)
    if scratch.sorted_count < job.k or job.k <= select.FEW_KEYS:
        keep_best(job, scratch)
    if segment.ids and scratch.found <= select.FEW_KEYS:
        for i in range(scratch.found):
            prefetch(segment.ids + (select.key_number(scratch.top[i]) - segment.first))


@kernel
def measure_picked(job: Job, scratch: Scratch, segment: SegmentView, count: int) -> None:
    """Measure the candidates at scratch.positions, and never again. For an excluded row, its
    bound is near enough.
    """
    bounds, kept = scratch.distance_bounds, 0
    for i in range(count):
        at = scratch.positions[i]
        scratch.picked_rows[kept] = row = scratch.candidates[at]
        kept += not reject_excluded(job, scratch, segment.first + row, bounds[at])
        bounds[at] = BIG
    if kept:
        measure(job, scratch, segment, scratch.picked_rows, kept)


@kernel
def rerank(job: Job, scratch: Scratch, segment: SegmentView, count: int, exact: bool) -> None:
    """Offer the candidates to the result. If `exact`, the bounds allow for the worst rounding."""
    scratch.reranked += count
    estimated = bool(segment.blocks) and not exact and segment.kind != BITS
    # Bounding rows of bytes reads as much as measuring them, so it must rule most of them out.
    if not has_bounds(segment) or count <= (job.k - scratch.found) * (1 if segment.sq8 else 3):
        measure(job, scratch, segment, scratch.candidates, count)
        note_errors(job, scratch, scratch.measured, count if estimated else 0)
        return
    error = 0.51 * math.sqrt(job.dim) if exact else LIKELY_ERROR
    bound_distances(job, scratch, segment, scratch.candidates, count, error)
    note_errors(job, scratch, scratch.distance_bounds, count if estimated else 0)
    bounds, positions, vectors = scratch.distance_bounds, scratch.positions, (count + 15) >> 4
    chosen = (
        select.pick(bounds, vectors, scratch.bound, positions) if scratch.bound < BIG else count
    )
    want = job.k
    while chosen > want or (chosen > 0 and scratch.bound >= BIG):
        # The likeliest go first, to set the bound that the others must beat. That takes more
        # than one turn if they are excluded.
        limit = min(select.find_cutoff(scratch, bounds, vectors, want), scratch.bound)
        measure_picked(job, scratch, segment, select.pick(bounds, vectors, limit, positions))
        chosen = select.pick(bounds, vectors, scratch.bound, positions)
        want *= 2
    measure_picked(job, scratch, segment, chosen)


@kernel
def measure_rejects(job: Job, scratch: Scratch, segment: SegmentView) -> None:
    """Record how near the filtered-out candidates are, from a sample of them."""
    rows, stride = scratch.rejects, 1 + scratch.reject_count // MAX_MEASURED_REJECTS
    weight = stride * weigh_reject(scratch, segment) if segment.masks else stride
    count, bounded = scratch.reject_count // stride, has_bounds(segment)
    for i in range(count):
        rows[i] = rows[i * stride]
    if bounded:
        bound_distances(job, scratch, segment, rows, count, 0.0)
    for i in range(count):
        value = scratch.distance_bounds[i] if bounded else distance(job, scratch, segment, rows[i])
        note_reject(scratch, value, weight)
