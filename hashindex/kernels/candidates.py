"""From the buckets that a query probes to the rows that are worth reranking."""

import math

from hashindex.core.constants import HAMMING, IP
from hashindex.kernels.bits import scan_members
from hashindex.kernels.blocks import member_at, queue_list, scan_blocks
from hashindex.kernels.distances import dot
from hashindex.kernels.language import Ptr, i32, kernel
from hashindex.kernels.masks import count_filtered_out, mask_scores, queue_allowed, weigh_reject
from hashindex.kernels.records import BIG, FLOAT32, Job, SegmentView
from hashindex.kernels.route import aim, score_rows
from hashindex.kernels.scratch import Scratch
from hashindex.kernels.select import MAX_SCORE, find, find_cutoff, pick
from hashindex.kernels.self_check import MIN_CANDIDATES
from hashindex.kernels.simd import as_u8, prefetch
from hashindex.kernels.tables import prefetch_bytes

PREFETCHED_ROWS = 8  # of each segment, while the other segments are dealt with
MIN_SAMPLED = 24  # of the filtered-out rows that a plan's depth allows for
CROWDING = 0.2  # deeper results lie closer together, so candidates grow as this power of the depth


@kernel
def gather(scratch: Scratch, segment: SegmentView, rows: Ptr[i32], begin: int, end: int) -> None:
    """Append those of a run of listed rows that are new to the candidates, or to the rejects.

    Their estimates, if they have any, are in scratch.picked_scores.

    Row numbers come from a file, and this is where they are checked.
    """
    seen, seen_rows, allowed = scratch.seen, scratch.seen_rows, segment.allowed
    candidates, rejects = scratch.candidates, scratch.rejects
    kept, rejected, limit = scratch.candidate_count, scratch.reject_count, segment.rows
    for i in range(begin, end):
        row = rows[i]
        if row < 0 or row >= limit:
            continue
        bit = 1 << (row & 7)
        new = (seen[row >> 3] & bit) == 0
        seen[row >> 3] |= bit
        seen_rows[kept + rejected] = candidates[kept] = rejects[rejected] = row
        scratch.candidate_scores[kept] = scratch.picked_scores[i]
        is_allowed = not allowed or (allowed[row >> 3] & bit) != 0
        kept += new & is_allowed
        rejected += new & (not is_allowed)
    scratch.candidate_count, scratch.reject_count = kept, rejected


@kernel
def clear_seen(scratch: Scratch) -> None:
    for i in range(scratch.candidate_count + scratch.reject_count):
        scratch.seen[scratch.seen_rows[i] >> 3] = 0


@kernel
def gather_list(scratch: Scratch, segment: SegmentView, key: int) -> None:
    """Take every row of a bucket that has no codes."""
    at = find(segment.keys, segment.key_count, key)
    if at >= 0:
        span = segment.spans[at]
        gather(scratch, segment, segment.members + span.start, 0, span.size)


@kernel
def gather_preassigned(job: Job, scratch: Scratch, segment: SegmentView, query: int) -> None:
    """Take this segment's share of the rows that FAISS found."""
    count = job.preassigned_count
    rows, scores = job.preassigned + query * count, job.preassigned_scores + query * (count + 1)
    for i in range(count):
        scratch.picked_rows[0], scratch.picked_scores[0] = rows[i] - segment.first, scores[i]
        gather(scratch, segment, scratch.picked_rows, 0, 1)
    scratch.estimate_bound = scores[count]


@kernel
def gather_within(job: Job, scratch: Scratch, number: int, bound: float) -> None:
    """Add each of a segment's scanned entries that might beat the bound."""
    segment, scan = job.segments[number], scratch.bucket_scan
    positions, rows = scratch.positions, scratch.picked_rows
    for run in range(number, scratch.run_count, job.segment_count):
        begin, end = scratch.run_ends[run], scratch.run_ends[run + 1]
        count, early = pick(scan.lower_bounds + 16 * begin, end - begin, bound, positions), 0
        for i in range(count):
            rows[i] = member_at(scan, segment.members, 16 * begin + positions[i])
            scratch.picked_scores[i] = scan.estimates[16 * begin + positions[i]]
            early += 16 * begin + positions[i] < 16 * scratch.run_middles[run]
        gather(scratch, segment, rows, 0, early)
        before = scratch.candidate_count
        gather(scratch, segment, rows, early, count)
        scratch.late_count = scratch.candidate_count - before


@kernel
def gather_scanned(job: Job, scratch: Scratch, number: int) -> None:
    """A segment's candidates for scratch.estimate_bound."""
    scratch.candidate_count = scratch.reject_count = 0
    gather_within(job, scratch, number, scratch.estimate_bound)
    clear_seen(scratch)


@kernel
def gather_further(job: Job, scratch: Scratch, number: int, bound: float) -> None:
    """A segment's candidates for a wider bound, without those for scratch.estimate_bound."""
    scratch.candidate_count = scratch.reject_count = 0
    gather_within(job, scratch, number, scratch.estimate_bound)
    before = scratch.candidate_count
    gather_within(job, scratch, number, bound)
    clear_seen(scratch)
    scratch.candidate_count -= before
    for i in range(scratch.candidate_count):
        scratch.candidates[i] = scratch.candidates[before + i]
        scratch.candidate_scores[i] = scratch.candidate_scores[before + i]


@kernel
def leave_out(job: Job, scratch: Scratch, segment: SegmentView, begin: int, end: int) -> None:
    """Drop the excluded rows from among the best scores, so that they displace no others."""
    scan, positions = scratch.bucket_scan, scratch.positions
    want = 6 * scratch.excluded_count + 3 * job.plans[scratch.step].depth
    limit = find_cutoff(scratch, scan.estimates + 16 * begin, end - begin, want)
    for i in range(pick(scan.lower_bounds + 16 * begin, end - begin, limit, positions)):
        at = 16 * begin + positions[i]
        row = segment.first + member_at(scan, segment.members, at)
        if find(scratch.excluded, scratch.excluded_count, row) >= 0:
            scan.estimates[at] = scan.lower_bounds[at] = BIG


@kernel
def list_unscanned(scratch: Scratch, probes: int) -> tuple[int, int]:
    """List the probed buckets that the query has not scanned yet. Returns how many are in the
    likelier half of the route, and how many in all.
    """
    early = count = 0
    for i in range(probes):
        scratch.unscanned[count] = bucket = scratch.probed[i]
        count += scratch.scanned_by[bucket] != scratch.serial
        early = count if 2 * i < probes else early
        scratch.scanned_by[bucket] = scratch.serial
    return early, count


@kernel
def queue_buckets(job: Job, scratch: Scratch, probes: int) -> None:
    """Add a run of blocks for each segment to those of the query's earlier passes."""
    buckets, (early, count) = scratch.unscanned, list_unscanned(scratch, probes)
    plan, model, ends = job.plans[scratch.step], job.model, scratch.run_ends + scratch.run_count
    bases, margins = scratch.centre_scores, scratch.code_margins
    for number in range(job.segment_count):
        segment = job.segments[number]
        for i in range(count if segment.blocks else 0):
            prefetch(segment.spans + buckets[i])
        for i in range(count if segment.masks else 0):
            prefetch(segment.masks + segment.spans[buckets[i]].start)
    coded = 0 if job.metric == HAMMING else count
    score_rows(scratch, model, model.centres, buckets, coded, bases)
    square = dot(as_u8(scratch.projected), FLOAT32, model.reduced_dim, scratch.projected)
    # A margin below 0 would pass over the entries with the poorest codes, unseen by the self-check.
    error = max(plan.margin, 0.0) * model.code_error
    for i in range(coded):  # a code's error grows with the query's distance from the centre
        margins[i] = error if job.metric == IP else error * math.sqrt(max(bases[i] + square, 0.0))
    while job.allowed_share and 2 * scratch.sample_stride * MIN_SAMPLED <= plan.depth - job.k:
        scratch.sample_stride *= 2
    blocks = ends[0] = ends[0] if scratch.run_count else 0
    for number in range(job.segment_count):
        segment, middle = job.segments[number], blocks
        for i in range(count if segment.blocks else 0):
            span = segment.spans[buckets[i]]
            if segment.masks:
                blocks = queue_allowed(scratch, segment, blocks, span, bases[i], margins[i])
            else:
                blocks = queue_list(scratch.bucket_scan, blocks, span, bases[i], margins[i])
                scratch.scanned += span.size
            middle = blocks if i < early else middle
        scratch.run_middles[scratch.run_count + number], ends[number + 1] = middle, blocks
    scratch.run_count += job.segment_count


@kernel
def scan_buckets(job: Job, scratch: Scratch, probes: int) -> None:
    """Score the entries of the probed buckets, in every segment that has codes."""
    ends = scratch.run_ends + scratch.run_count
    aim(scratch, job.model, False)
    queue_buckets(job, scratch, probes)
    for number in range(job.segment_count):
        segment, begin, end = job.segments[number], ends[number], ends[number + 1]
        if job.metric == HAMMING:
            scan_members(scratch, segment, begin, end)
        else:
            subquantizers = job.model.subquantizers
            scan_blocks(scratch, scratch.bucket_scan, segment.blocks, subquantizers, begin, end)
        if job.leave_out:
            leave_out(job, scratch, segment, begin, end)
        scratch.scanned += 16 * (end - begin) * bool(segment.masks)
        # Earlier runs are masked again, since the sample's stride may have grown.
        for run in range(number, scratch.run_count if segment.masks else 0, job.segment_count):
            mask_scores(scratch, segment, scratch.run_ends[run], scratch.run_ends[run + 1])


@kernel
def prefetch_candidates(scratch: Scratch, segment: SegmentView) -> None:
    table = segment.sq8 if segment.sq8 else segment.vectors
    size = segment.sq8_bytes if segment.sq8 else segment.row_bytes
    for i in range(min(scratch.candidate_count, PREFETCHED_ROWS)):
        prefetch_bytes(table + scratch.candidates[i] * size, size)


@kernel
def bound_estimates(job: Job, scratch: Scratch) -> int:
    """Set scratch.estimate_bound to the estimate at the plan's depth, and gather the first
    segment's candidates. Returns the number of the segment that has the most.

    Under masks only allowed entries have estimates, so it starts from k and works its way up.
    """
    depth = enough = job.plans[scratch.step].depth
    if job.allowed_share:
        enough = min(depth, int(job.k * (depth / job.k) ** CROWDING) + scratch.excluded_count)
    want, blocks = max(enough + enough // 4, MIN_CANDIDATES), scratch.run_ends[scratch.run_count]
    while True:
        scratch.estimate_bound = find_cutoff(scratch, scratch.bucket_scan.estimates, blocks, want)
        exhausted = scratch.estimate_bound >= MAX_SCORE / 2
        lacking = depth + depth // 4 - want - count_filtered_out(scratch, scratch.estimate_bound)
        if lacking > want // 2 and not exhausted:
            want += min(lacking, want)
            continue
        kept, late, rejected, largest, most = 0, 0, 0.0, 0, 0
        for number in range(job.segment_count - 1, -1, -1):
            gather_scanned(job, scratch, number)
            kept, late = kept + scratch.candidate_count, late + scratch.late_count
            rejected += scratch.reject_count * weigh_reject(scratch, job.segments[number])
            if scratch.candidate_count >= most:
                largest, most = number, scratch.candidate_count
            if job.segment_count > 1:
                prefetch_candidates(scratch, job.segments[number])
        # Replicas of a few rows may have taken all the places.
        if exhausted or (kept + rejected >= depth and (kept >= enough or not job.allowed_share)):
            scratch.late_share = late / max(kept, 1)
            return largest
        want *= 2
