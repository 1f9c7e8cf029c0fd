"""The calls that answer a batch of queries: approximately, exactly, or only as far as routing.

Each returns how many queries it could not settle, or -1 less the position of one that is not
finite. Results are shaped (queries, k), and places that cannot be filled are at infinity.
"""

import math

from hashindex.kernels import candidates
from hashindex.kernels.batch import order_queries, take_in_order
from hashindex.kernels.distances import take_query
from hashindex.kernels.filter_depth import first_deep_enough, measure_depth, route_at_likely_depth
from hashindex.kernels.language import Ptr, exported, f32, i64, kernel
from hashindex.kernels.masks import ALL_LANES
from hashindex.kernels.packed import pack_candidates
from hashindex.kernels.records import BIG, UNSURE, Job, SegmentView
from hashindex.kernels.rerank import has_bounds, keep_best, measure_rejects, rerank
from hashindex.kernels.route import prepare_scoring, project, route, route_further
from hashindex.kernels.scratch import MAX_BATCH, Scratch
from hashindex.kernels.select import MAX_KEY, key_number, key_score
from hashindex.kernels.self_check import choose_bound
from hashindex.kernels.simd import append_lanes, count_from, store

CHUNK_BYTES = 400_000  # exact search takes all its queries past this much data at a time
RESTART_STEP = 3  # times the depth, at least, for a query that must start over
MIN_TO_PACK_SQ8, MIN_TO_PACK_BYTES = 16, 5  # queries: fewer do not repay packing the rows


@exported
def search_batch(
    job: Job, scratch: Scratch, queries: Ptr[f32], count: int, ids: Ptr[i64], distances: Ptr[f32]
) -> int:
    """A query that no plan was deep enough for gets NaN as its first distance, and as its first id
    the depth to ask for next; or UNSURE, if its preassigned candidates failed the self-check.
    """
    ordered = bool(job.model) and job.model.groups < count <= MAX_BATCH  # fewer share little
    status = order_queries(job, scratch, queries, count) if ordered else 0
    if status:
        return status
    unsettled = 0
    for turn in range(count):
        query = turn
        if ordered:
            query = take_in_order(job, scratch, queries, count, turn)
        elif not take_query(job, scratch, queries + job.width * query):
            return -1 - query
        elif job.model:
            project(job, scratch, job.model)
        if job.model:
            prepare_scoring(scratch, job.model)
        needed = search_until_deep_enough(job, scratch, query)
        write_result(job, scratch, ids + job.k * query, distances + job.k * query)
        if needed:
            ids[job.k * query] = needed
            distances[job.k * query] = math.nan
            unsettled += 1
    return unsettled


@kernel
def search_until_deep_enough(job: Job, scratch: Scratch, query: int) -> float:
    """Follow the escalation schedule until the results lie within a plan's depth. Returns 0, or
    the depth to start over at if the schedule ends too soon, or UNSURE.
    """
    scratch.step = scratch.run_count = scratch.sampled_count = 0
    scratch.sample_stride, scratch.serial, scratch.excluded_ball = 1, scratch.serial + 1, False
    scratch.offset = job.route_traits[2 * query + 1] if job.route_traits else 1.0
    probes = route_at_likely_depth(job, scratch) if job.model else 0
    while True:
        clear_result(job, scratch, query)
        search_probed(job, scratch, query, probes)
        keep_best(job, scratch)
        needed, depth = measure_depth(job, scratch), job.plans[scratch.step].depth
        if needed <= depth:
            return 0 if rerank_until_sure(job, scratch) else UNSURE
        scratch.step = first_deep_enough(job, scratch.step, needed)
        if job.plans[scratch.step].depth < needed:
            return max(needed, RESTART_STEP * job.plans[scratch.step].depth)
        probes = route(job, scratch)


@kernel
def rerank_until_sure(job: Job, scratch: Scratch) -> bool:
    """Rerank more of the scanned entries while the self-check calls for them. False if they would
    have to come from FAISS.
    """
    bound = choose_bound(job, scratch)
    while bound > scratch.estimate_bound:
        if job.preassigned:
            return False
        for number in range(job.segment_count):
            candidates.gather_further(job, scratch, number, bound)
            if scratch.candidate_count:
                rerank(job, scratch, job.segments[number], scratch.candidate_count, False)
        keep_best(job, scratch)
        scratch.estimate_bound = bound
        bound = choose_bound(job, scratch)
    return True


@kernel
def scan_until_sure(job: Job, scratch: Scratch, probes: int) -> tuple[int, int]:
    """Scan the probed buckets, and twice as many for as long as the less likely half of them has
    too many of the candidates: the router is then surer than it should be. Returns the number
    probed, and that of the segment with the most candidates.
    """
    before = 0
    while True:
        candidates.scan_buckets(job, scratch, probes)
        leader = candidates.bound_estimates(job, scratch)
        if scratch.late_share <= job.plans[scratch.step].max_late_share or probes <= before:
            return probes, leader
        before, probes = probes, route_further(job, scratch, probes)


@kernel
def search_probed(job: Job, scratch: Scratch, query: int, probes: int) -> None:
    """Scan the probed buckets of every segment, and rerank their candidates."""
    given, given_count = job.preassigned + query * job.preassigned_count, job.preassigned_count
    scanning, leader = bool(job.model) and not job.preassigned, 0
    if scanning:
        probes, leader = scan_until_sure(job, scratch, probes)
    # The segment with the most candidates goes first, to set the bound that the others must beat.
    for turn in range(job.segment_count):
        number = turn - (turn <= leader) if turn else leader
        segment = job.segments[number]
        if not segment.spans:
            scratch.scanned += segment.rows
            rerank(job, scratch, segment, list_allowed(scratch, segment, 0, segment.rows)[0], True)
            scratch.in_sequence = False
            continue
        if scanning and segment.blocks:
            if turn or leader:  # otherwise `bound_estimates` has just gathered them
                candidates.gather_scanned(job, scratch, number)
        else:
            scratch.candidate_count = scratch.reject_count = 0
            if segment.keys:
                for i in range(probes if job.model else given_count):
                    candidates.gather_list(
                        scratch, segment, scratch.probed[i] if job.model else given[i]
                    )
                scratch.scanned += scratch.candidate_count + scratch.reject_count
            else:
                candidates.gather_preassigned(job, scratch, segment, query)
            candidates.clear_seen(scratch)
        if scratch.candidate_count:
            rerank(job, scratch, segment, scratch.candidate_count, False)
        if scratch.reject_count:
            measure_rejects(job, scratch, segment)


@kernel
def clear_result(job: Job, scratch: Scratch, query: int) -> None:
    scratch.found = scratch.sorted_count = 0
    scratch.reject_distance_count = scratch.excluded_count = 0
    scratch.bound = scratch.estimate_bound = BIG
    scratch.error_count = 0
    if job.excluded_starts:
        scratch.excluded = job.excluded + job.excluded_starts[query]
        scratch.excluded_count = job.excluded_starts[query + 1] - job.excluded_starts[query]


@kernel
def write_result(job: Job, scratch: Scratch, ids: Ptr[i64], distances: Ptr[f32]) -> None:
    for i in range(scratch.found):
        row, distances[i] = key_number(scratch.top[i]), key_score(scratch.top[i])
        if not job.numbered:
            segments = job.segments
            while row >= segments[0].first + segments[0].rows:
                segments += 1
            segment, row = segments[0], row - segments[0].first
            row = segment.ids[row] if segment.ids else segment.first_id + row
        ids[i] = row
    for i in range(scratch.found, job.k):
        ids[i], distances[i] = -1, math.inf


@kernel
def list_allowed(
    scratch: Scratch, segment: SegmentView, begin: int, enough: int
) -> tuple[int, int]:
    """Make candidates of the allowed rows from `begin`, a multiple of 16, until there are enough.
    Returns their count, and the row to go on from.
    """
    count, bits, row = 0, segment.allowed, begin
    while row < segment.rows and count < enough:
        mask = (1 << min(segment.rows - row, 16)) - 1
        if bits:
            mask &= bits[row >> 3] + 256 * bits[(row >> 3) + 1]
        if mask == ALL_LANES:
            store(scratch.candidates + count, count_from(row))
            count += 16
        else:
            count += append_lanes(scratch.candidates + count, mask, row)
        row += 16
    scratch.in_sequence = 2 * count > row - begin
    return count, row


@exported
def search_exact(
    job: Job, scratch: Scratch, queries: Ptr[f32], count: int, ids: Ptr[i64], distances: Ptr[f32]
) -> int:
    """A query with fewer than k eligible rows counts as unsettled."""
    keys = ids  # until the end, each query keeps the keys of its best rows where its ids will go
    for i in range(count * job.k):
        keys[i] = MAX_KEY
    status = 0
    for number in range(job.segment_count):
        segment, begin = job.segments[number], 0
        size = segment.sq8_bytes if segment.sq8 else segment.row_bytes
        enough = (max(CHUNK_BYTES // size, 4 * job.k) + 63) & ~63
        while begin < segment.rows and not status:
            rows, begin = list_allowed(scratch, segment, begin, enough)
            scratch.scanned += rows * count
            if rows:
                status = search_chunk(job, scratch, queries, count, keys, segment, rows)
    scratch.in_sequence = scratch.is_packed = False
    for query in range(0 if status else count):
        restore_result(job, scratch, query, keys)
        write_result(job, scratch, ids + job.k * query, distances + job.k * query)
        status += scratch.found < job.k
    return status


@kernel
def search_chunk(
    job: Job,
    scratch: Scratch,
    queries: Ptr[f32],
    count: int,
    keys: Ptr[i64],
    segment: SegmentView,
    rows: int,
) -> int:
    """Take every query past the `rows` candidates, while those are in cache."""
    many = count >= (MIN_TO_PACK_SQ8 if segment.sq8 else MIN_TO_PACK_BYTES)
    worth_packing = many and rows >= 32 and has_bounds(segment)
    scratch.is_packed = worth_packing and pack_candidates(scratch, segment, job.width, rows)
    for query in range(count):
        if not take_query(job, scratch, queries + job.width * query):
            return -1 - query
        restore_result(job, scratch, query, keys)
        rerank(job, scratch, segment, rows, True)
        keep_best(job, scratch)
        for i in range(scratch.found):
            keys[query * job.k + i] = scratch.top[i]
    return 0


@kernel
def restore_result(job: Job, scratch: Scratch, query: int, keys: Ptr[i64]) -> None:
    clear_result(job, scratch, query)
    for i in range(job.k):
        scratch.top[i] = keys[query * job.k + i]
        scratch.found += scratch.top[i] != MAX_KEY
    scratch.sorted_count = scratch.found
    keep_best(job, scratch)


@exported
def route_batch(
    job: Job, scratch: Scratch, queries: Ptr[f32], count: int, buckets: Ptr[i64], costs: Ptr[f32]
) -> int:
    """Up to k buckets a query, best first, and the threshold that would admit each."""
    model, scratch.step = job.model, 0
    for query in range(count):
        if job.projected:
            for j in range(model.reduced_dim):
                scratch.projected[j] = queries[query * model.reduced_dim + j]
        elif take_query(job, scratch, queries + job.width * query):
            project(job, scratch, model)
        else:
            return -1 - query
        prepare_scoring(scratch, model)
        probes = route(job, scratch)
        if job.route_traits:
            job.route_traits[2 * query] = scratch.entropy
            job.route_traits[2 * query + 1] = scratch.offset
        for i in range(job.k):
            buckets[job.k * query + i] = scratch.probed[i] if i < probes else -1
            costs[job.k * query + i] = (
                key_score(scratch.sorted_route[i]) if i < probes else math.inf
            )
    return 0
