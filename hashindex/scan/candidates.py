"""The rows of one segment that are worth reranking, from the buckets that a query probes."""

import math
from typing import Any

from hashindex.metrics import IP
from hashindex.scan.blocks import queue, scan
from hashindex.scan.compiling import inner
from hashindex.scan.distances import dot
from hashindex.scan.masks import (
    hide_refused,
    queue_admitted,
    refused_weight,
    refused_within,
    send_for_masks,
)
from hashindex.scan.records import BIG, FLOAT32, SEGMENT_BYTES, as_segment
from hashindex.scan.route import score
from hashindex.scan.select import REAL, cutoff, find, pick
from hashindex.scan.simd import f32, i32, i64, prefetch, u8
from hashindex.scan.tables import fetch

FEW_ROWS = 8
SAMPLED = 24  # refused rows, at least, of those that the depth allows for
CROWDING = 0.2  # the deeper results lie, the closer they crowd: candidates grow as this power


@inner
def gather(work: Any, segment: Any, rows: int, count: int) -> None:
    """Append the listed rows that are new to this query to work.rows, or to work.refused.

    Row numbers come from a file, and this is where they are checked.
    """
    listed, seen, marked = i32(rows), u8(work.seen), i32(work.seen_rows)
    out, refused, admitted = i32(work.rows), i32(work.refused), segment.admitted
    kept, dropped, limit = work.kept, work.dropped, segment.rows
    for i in range(count):
        row = listed[i]
        if row < 0 or row >= limit:
            continue
        bit = 1 << (row & 7)
        new = (seen[row >> 3] & bit) == 0
        seen[row >> 3] |= bit
        marked[kept + dropped] = out[kept] = refused[dropped] = row
        allowed = admitted == 0 or (u8(admitted)[row >> 3] & bit) != 0
        kept += new & allowed
        dropped += new & (not allowed)
    work.kept, work.dropped = kept, dropped


@inner
def forget(work: Any) -> None:
    """Clear what `gather` has marked."""
    for i in range(work.kept + work.dropped):
        u8(work.seen)[i32(work.seen_rows)[i] >> 3] = 0


@inner
def from_list(work: Any, segment: Any, key: int) -> None:
    at = find(segment.keys, segment.lists, key)
    if at >= 0:
        span = i32(segment.spans + 8 * at)
        gather(work, segment, segment.members + 4 * span[0], span[1])


@inner
def from_given(work: Any, segment: Any, given: int, count: int) -> None:
    """Take this segment's share of the rows that another scanner found."""
    for i in range(count):
        i32(work.picks)[0] = i64(given)[i] - segment.first
        gather(work, segment, work.picks, 1)


@inner
def hide(job: Any, work: Any, segment: Any, begin: int, end: int) -> None:
    """Drop the leading scores of the excluded rows, so that they take no place from others."""
    picks, listed = i32(work.picks), i32(work.block_list)
    limit = cutoff(
        work, work.estimates + 64 * begin, end - begin, 6 * work.excluded_count + 3 * job.depth
    )
    for i in range(pick(work.hopes + 64 * begin, end - begin, limit, work.picks)):
        at = 16 * begin + picks[i]
        row = segment.first + i32(segment.members)[16 * listed[at >> 4] + (at & 15)]
        if find(work.excluded, work.excluded_count, row) >= 0:
            f32(work.estimates)[at] = f32(work.hopes)[at] = BIG


@inner
def from_codes(job: Any, work: Any, segment: Any, number: int) -> None:
    """Take each of the segment's scanned entries that might beat work.estimate_bound."""
    work.kept = work.dropped = 0
    for run in range(number, work.runs, job.segment_count):
        begin, end = i32(work.ends)[run], i32(work.ends)[run + 1]
        picks, listed = i32(work.picks), i32(work.block_list + 4 * begin)
        count = pick(work.hopes + 64 * begin, end - begin, work.estimate_bound, work.picks)
        for i in range(count):
            picks[i] = i32(segment.members)[16 * listed[picks[i] >> 4] + (picks[i] & 15)]
        gather(work, segment, work.picks, count)
    forget(work)


@inner
def send_for_rows(segment: Any, rows: int, count: int) -> None:
    """So that what reranking reads first is on its way while other segments are dealt with."""
    table = segment.sketch if segment.sketch else segment.vectors
    size = segment.sketch_bytes if segment.sketch else segment.row_bytes
    for i in range(count):
        fetch(table + i32(rows)[i] * size, size)


@inner
def unvisited(work: Any, probes: int) -> int:
    """List in work.buckets the probed buckets that no earlier pass of this query has scanned."""
    visits, count = i64(work.visits), 0
    for i in range(probes):
        i32(work.buckets)[count] = bucket = i32(work.probed)[i]
        count += visits[bucket] != work.visit
        visits[bucket] = work.visit
    return count


@inner
def scan_buckets(job: Any, work: Any, model: Any, probes: int) -> None:
    """Score the probed buckets of every segment that has codes. Each segment adds a run of blocks
    to those of the query's earlier passes.
    """
    buckets, bases, reaches = work.probed, f32(work.costs), f32(work.lower)
    if job.deeper or work.runs:
        buckets, probes = work.buckets, unvisited(work, probes)
    for number in range(job.segment_count):
        segment = as_segment(job.segments + number * SEGMENT_BYTES)
        for i in range(probes if segment.blocks else 0):
            prefetch(segment.spans + 8 * i32(buckets)[i])
        if segment.masks:
            send_for_masks(segment, buckets, probes)
    score(work, model, model.centres, buckets, probes, work.costs)
    square = dot(work.projected, FLOAT32, model.width, work.projected)
    error, ends = job.margin * model.code_error, i32(work.ends + 4 * work.runs)
    for i in range(probes):  # a code's error grows with the query's distance from the centre
        reaches[i] = error if job.metric == IP else error * math.sqrt(max(bases[i] + square, 0.0))
    while job.share and 2 * work.stride * SAMPLED <= job.depth - job.k:
        work.stride *= 2
    blocks = ends[0] = ends[0] if work.runs else 0
    for number in range(job.segment_count):
        segment = as_segment(job.segments + number * SEGMENT_BYTES)
        for i in range(probes if segment.blocks else 0):
            span = segment.spans + 8 * i32(buckets)[i]
            if segment.masks:
                blocks = queue_admitted(work, segment, blocks, span, bases[i], reaches[i])
            else:
                blocks = queue(work, blocks, span, bases[i], reaches[i])
                work.scanned += i32(span)[1]
        ends[number + 1] = blocks
    work.runs += job.segment_count
    for number in range(job.segment_count):
        segment = as_segment(job.segments + number * SEGMENT_BYTES)
        scan(work, segment.blocks, model.parts, ends[number], ends[number + 1])
        if job.hide:
            hide(job, work, segment, ends[number], ends[number + 1])
        if segment.masks:
            work.scanned += 16 * (ends[number + 1] - ends[number])
            for run in range(number, work.runs, job.segment_count):  # the stride may have grown
                hide_refused(work, segment, i32(work.ends)[run], i32(work.ends)[run + 1])


@inner
def bound_estimates(job: Any, work: Any) -> int:
    """Set work.estimate_bound to the depth-th estimate. This leaves the first segment's rows taken,
    and returns the number of the segment with the most to take.

    Under masks only admitted entries have estimates, so it starts from k and works its way up.
    """
    enough, entries = job.depth, job.depth + job.depth // 4
    if job.share:
        enough = min(enough, int(job.k * (enough / job.k) ** CROWDING) + work.excluded_count)
    want, blocks = enough + enough // 4, i32(work.ends)[work.runs]
    while True:
        work.estimate_bound = cutoff(work, work.estimates, blocks, want)
        exhausted = work.estimate_bound >= REAL / 2
        lacking = entries - want - refused_within(work, work.estimate_bound)
        if lacking > want // 2 and not exhausted:
            want += min(lacking, want)
            continue
        kept, refused, leader, most = 0, 0.0, 0, 0
        for number in range(job.segment_count - 1, -1, -1):
            segment = as_segment(job.segments + number * SEGMENT_BYTES)
            from_codes(job, work, segment, number)
            kept, refused = kept + work.kept, refused + work.dropped * refused_weight(work, segment)
            if work.kept >= most:
                leader, most = number, work.kept
            if job.segment_count > 1:
                send_for_rows(segment, work.rows, min(work.kept, FEW_ROWS))
        # Copies of a few rows may have taken all the places.
        if exhausted or (kept + refused >= job.depth and (kept >= enough or not job.share)):
            return leader
        want *= 2
