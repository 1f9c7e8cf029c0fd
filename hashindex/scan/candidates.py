"""The rows of one segment that are worth reranking, from the buckets that a query probes."""

import math
from typing import Any

from hashindex.metrics import IP
from hashindex.scan.blocks import queue, scan
from hashindex.scan.compiling import inner
from hashindex.scan.distances import dot
from hashindex.scan.records import BIG, FLOAT32
from hashindex.scan.route import score
from hashindex.scan.select import REAL, cutoff, find, pick
from hashindex.scan.simd import f32, i32, i64, prefetch, u8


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
def hide(work: Any, segment: Any, blocks: int) -> None:
    """Drop the scores of the query's own row, so that it searches as a stranger would."""
    row = i64(work.excluded)[0] - segment.first
    for i in range(blocks):
        members = i32(segment.members + 64 * i32(work.block_list)[i])
        for lane in range(16):
            if members[lane] == row:
                f32(work.estimates)[16 * i + lane] = f32(work.hopes)[16 * i + lane] = BIG


@inner
def from_codes(job: Any, work: Any, model: Any, segment: Any, probes: int) -> None:
    """Scan the probed buckets, and take each entry that might beat the depth-th estimate."""
    probed, bases = i32(work.probed), f32(work.costs)
    for i in range(probes):
        prefetch(segment.spans + 8 * probed[i])
    score(work, model, model.centres, work.probed, probes, work.costs)
    square = dot(work.projected, FLOAT32, model.width, work.projected)
    blocks, error = 0, job.margin * model.code_error
    for i in range(probes):
        # A code's error grows with the query's distance from the bucket's centre.
        reach = 1.0 if job.metric == IP else math.sqrt(max(bases[i] + square, 0.0))
        span = segment.spans + 8 * probed[i]
        blocks = queue(work, blocks, span, bases[i], error * reach)
        work.scanned += i32(span)[1]
    scan(work, segment.blocks, model.parts, blocks)
    if job.hide:
        hide(work, segment, blocks)
    picks, listed, want = i32(work.picks), i32(work.block_list), job.depth + job.depth // 4
    while True:
        limit = min(cutoff(work, work.estimates, blocks, want), work.estimate_bound)
        count = pick(work.hopes, blocks, limit, work.picks)
        for i in range(count):
            picks[i] = i32(segment.members)[16 * listed[picks[i] >> 4] + (picks[i] & 15)]
        gather(work, segment, work.picks, count)
        # Copies of a few rows may have taken all the places.
        if work.kept + work.dropped >= job.depth or limit >= min(work.estimate_bound, REAL / 2):
            break
        want *= 2
    work.estimate_bound = limit
