"""The one compiled call that answers a batch of queries."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numba

from hashindex.scan.candidates import (
    bound_estimates,
    forget,
    from_codes,
    from_given,
    from_list,
    scan_buckets,
)
from hashindex.scan.compiling import inner, jit
from hashindex.scan.depth import climbed, depth_needed, first_route
from hashindex.scan.distances import take_query
from hashindex.scan.packed import pack_rows
from hashindex.scan.records import (
    BIG,
    EXACT,
    ROUTE_PROJECTED,
    SEARCH,
    SEGMENT_BYTES,
    WORST,
    as_job,
    as_model,
    as_segment,
    as_work,
)
from hashindex.scan.rerank import has_bounds, note_rivals, rerank, trim
from hashindex.scan.route import project, report, route, take_projection
from hashindex.scan.select import key_score
from hashindex.scan.simd import append_lanes, array_data, f32, i32, i64, u8

CHUNK_BYTES = 400_000  # exact search takes all its queries past this much data at a time
PACK_SKETCHES, PACK_BYTES = 16, 5  # the fewest queries that repay packing each kind of row


@inner
def start(job: Any, work: Any, query: int) -> None:
    work.found = work.settled = work.rival_count = work.excluded_count = 0
    work.bound = work.estimate_bound = BIG
    if job.excluded_starts:
        starts = i64(job.excluded_starts)
        work.excluded = job.excluded + 8 * starts[query]
        work.excluded_count = starts[query + 1] - starts[query]


@inner
def list_admitted(work: Any, segment: Any, begin: int, enough: int) -> int:
    """Put admitted rows from `begin`, a multiple of 16, in work.rows, until there are enough."""
    count, bits, row = 0, u8(segment.admitted), begin
    while row < segment.rows and count < enough:
        mask = (1 << min(segment.rows - row, 16)) - 1
        if segment.admitted:
            mask &= bits[row >> 3] + 256 * bits[(row >> 3) + 1]
        count += append_lanes(work.rows + 4 * count, mask, row)
        row += 16
    work.listed_to, work.in_sequence = row, 2 * count > row - begin
    return count


@inner
def search(job: Any, work: Any, query: int, probes: int) -> None:
    given = job.given + 8 * query * job.given_count
    scanning = job.model != 0 and job.given == 0
    if scanning:
        scan_buckets(job, work, as_model(job.model), probes)
    # The segment with the most candidates goes first, to set the bound that the others must beat.
    leader = bound_estimates(job, work) if scanning else 0
    for turn in range(job.segment_count):
        number = turn - (turn <= leader) if turn else leader
        segment = as_segment(job.segments + number * SEGMENT_BYTES)
        if segment.spans == 0:
            work.scanned += segment.rows
            rerank(job, work, segment, list_admitted(work, segment, 0, segment.rows), True)
            work.in_sequence = False
            continue
        if scanning and segment.blocks:
            if turn or leader:
                from_codes(job, work, segment, number)
        else:
            work.kept = work.dropped = 0
            if segment.keys:
                for i in range(probes if job.model else job.given_count):
                    from_list(work, segment, i32(work.probed)[i] if job.model else i64(given)[i])
                work.scanned += work.kept + work.dropped
            else:
                from_given(work, segment, given, job.given_count)
            forget(work)
        if work.kept:
            rerank(job, work, segment, work.kept, False)
        if work.dropped:
            note_rivals(job, work, segment, work.dropped)


@inner
def swap_scores(work: Any) -> None:
    """So that routing again leaves the scores of the buckets that are scanned already."""
    work.estimates, work.spare_estimates = work.spare_estimates, work.estimates
    work.hopes, work.spare_hopes = work.spare_hopes, work.hopes
    work.block_list, work.spare_list = work.spare_list, work.block_list


@inner
def settle(ladder: int, work: Any, query: int) -> bool:
    """Search ever deeper until the results lie within the depth. False if no job is deep enough."""
    model, probes, work.walled = as_model(as_job(ladder).model), 0, False
    if as_job(ladder).model:
        ladder, probes = first_route(ladder, work, model)
    work.runs, work.aside_count, work.stride, work.visit = 0, 0, 1, work.visit + 1
    while True:
        job = as_job(ladder)
        start(job, work, query)
        search(job, work, query, probes)
        trim(job, work)
        needed = depth_needed(job, work)
        if needed <= job.depth:
            return True
        ladder = climbed(ladder, needed)
        if as_job(ladder).depth < needed:
            return False
        swap_scores(work)
        probes = route(as_job(ladder), work, model)
        swap_scores(work)


@inner
def write_result(job: Any, work: Any, settled: bool, ids: int, distances: int) -> bool:
    """False, with NaN for the first distance, if the query must be asked again more widely."""
    for i in range(job.k):
        if i >= work.found:
            i64(ids)[i], f32(distances)[i] = -1, math.inf
            continue
        key = i64(work.top)[i]
        row, at = key & 0xFFFFFFFF, job.segments
        f32(distances)[i] = key_score(key)
        if not job.numbered:
            while not 0 <= row - as_segment(at).first < as_segment(at).rows:
                at += SEGMENT_BYTES
            segment = as_segment(at)
            row -= segment.first
            row = i64(segment.ids)[row] if segment.ids else segment.first_id + row
        i64(ids)[i] = row
    if work.found < job.k or not settled:
        f32(distances)[0] = math.nan
        return False
    return True


@inner
def exact_round(
    job: Any, work: Any, queries: int, count: int, keys: int, segment: Any, rows: int
) -> int:
    """Take every query past the rows in work.rows. Each keeps its best keys so far in `keys`."""
    fewest = PACK_SKETCHES if segment.sketch else PACK_BYTES
    worth_packing = count >= fewest and rows >= 32 and has_bounds(segment)
    work.are_packed = worth_packing and pack_rows(work, segment, job.dim, rows)
    for query in range(count):
        if not take_query(job, work, queries + 4 * job.dim * query):
            return -1 - query
        resume(job, work, query, keys)
        rerank(job, work, segment, rows, True)
        trim(job, work)
        for i in range(work.found):
            i64(keys)[query * job.k + i] = i64(work.top)[i]
    return 0


@inner
def resume(job: Any, work: Any, query: int, keys: int) -> None:
    start(job, work, query)
    for i in range(job.k):
        i64(work.top)[i] = i64(keys)[query * job.k + i]
        work.found += i64(work.top)[i] != WORST
    work.settled = work.found
    trim(job, work)


@inner
def exact(job: Any, work: Any, queries: int, count: int, keys: int) -> int:
    for i in range(count * job.k):
        i64(keys)[i] = WORST
    bad = 0
    for number in range(job.segment_count):
        segment = as_segment(job.segments + number * SEGMENT_BYTES)
        size = segment.sketch_bytes if segment.sketch else segment.row_bytes
        work.listed_to, enough = 0, (max(CHUNK_BYTES // size, 4 * job.k) + 63) & ~63
        while work.listed_to < segment.rows and not bad:
            rows = list_admitted(work, segment, work.listed_to, enough)
            work.scanned += rows * count
            if rows:
                bad = exact_round(job, work, queries, count, keys, segment, rows)
    work.in_sequence = work.are_packed = False
    return bad


def _run(job_address: int, work_address: int, queries: int, count: int, ids: int, out: int) -> int:
    """Answer `count` queries. The three arrays are C-ordered and given by their `id`.

    Returns the number that must be asked again, or -1 less the position of one with a bad value.
    """
    job, work = as_job(job_address), as_work(work_address)
    queries, ids, out = array_data(queries), array_data(ids), array_data(out)
    model, unanswered = as_model(job.model), 0
    bad = exact(job, work, queries, count, ids) if job.mode == EXACT else 0
    if bad:
        return bad
    for query in range(count):
        row_ids, row_out = ids + 8 * job.k * query, out + 4 * job.k * query
        if job.mode == EXACT:
            resume(job, work, query, ids)
            unanswered += not write_result(job, work, True, row_ids, row_out)
            continue
        if job.mode == ROUTE_PROJECTED:
            for j in range(model.width):
                f32(work.projected)[j] = f32(queries)[query * model.width + j]
        elif not take_query(job, work, queries + 4 * job.dim * query):
            return -1 - query
        elif job.model:
            project(job, work, model)
        if job.model:
            take_projection(work, model)
        if job.mode == SEARCH:
            settled = settle(job_address, work, query)
            unanswered += not write_result(job, work, settled, row_ids, row_out)
        else:
            report(work, route(job, work, model), job.k, row_ids, row_out)
    return unanswered


@functools.cache
def compiled() -> Callable[..., int]:
    """`_run` as machine code, called with no dispatch on the types of its arguments."""
    return _dispatcher.compile((numba.int64,) * 6)


_dispatcher = jit(_run, _nrt=False)
