"""How deep a filtered search must go: a guess before it scans, and a check after.

A search's depth is how many rows, admitted or not, may lie within its k-th result. A job may be
the first of a ladder of ever deeper ones, which lie one after another in memory.
"""

import math
from typing import Any

from hashindex.metrics import IP
from hashindex.scan.compiling import inner
from hashindex.scan.masks import admitted_in
from hashindex.scan.records import JOB_BYTES, SEGMENT_BYTES, as_job, as_segment
from hashindex.scan.route import choose, likeliest, spares_breadth
from hashindex.scan.select import key_score
from hashindex.scan.simd import f32, i32, i64

NEARLY_ALL = 0.9  # of the rows admitted: beyond this, a guess from the buckets does not pay
LEAST_SHARE = 1 / 32  # of the filter's overall share: the least that a guess assumes
SPARE_GROUPS = 1.25  # a deeper plan's groups are opened only if they are this many times more
WALL = 0.975  # of the refused rows before the last result, that are before the first too
LEAP = 4  # at most: after too shallow a pass, the results seem deeper than they are


@inner
def climbed(ladder: int, depth: float) -> int:
    """The address of the first job, from this one on, that is deep enough; or of the last."""
    while as_job(ladder).deeper and as_job(ladder).depth < depth:
        ladder += JOB_BYTES
    return ladder


@inner
def likely_depth(k: int, share: float) -> float:
    """Of the k-th admitted row, and a deviation more, if this share of the rows is admitted."""
    return (k + math.sqrt(k * max(1 - share, 0.0))) / share - 0.5


@inner
def share_nearby(job: Any, work: Any, count: int) -> float:
    """The share of rows that the filter admits in the query's likeliest buckets."""
    costs, best = f32(work.costs), math.inf
    for i in range(count):
        best = min(best, costs[i])
    admitted, entries = 1e-9 * job.share, 1e-9
    for number in range(job.segment_count):
        segment = as_segment(job.segments + number * SEGMENT_BYTES)
        for i in range(count if segment.masks else 0):
            span, chance = segment.spans + 8 * i32(work.buckets)[i], math.exp(best - costs[i])
            admitted += chance * admitted_in(segment, span)
            entries += chance * i32(span)[1]
    return max(admitted / entries, LEAST_SHARE * job.share)


@inner
def first_route(ladder: int, work: Any, model: Any) -> tuple[int, int]:
    """The address of the job that is likely to be deep enough, and its number of probes."""
    job = as_job(ladder)
    at = climbed(ladder, likely_depth(job.k, job.share)) if job.share else ladder
    opened = as_job(at).groups
    blocks, count = likeliest(work, model, opened)
    if 0 < job.share < NEARLY_ALL:
        at = climbed(ladder, likely_depth(job.k, share_nearby(job, work, count)))
        if min(as_job(at).groups, model.groups) > SPARE_GROUPS * opened:
            blocks, count = likeliest(work, model, as_job(at).groups)
    return at, choose(as_job(at), work, model, blocks, count)


@inner
def depth_needed(job: Any, work: Any) -> float:
    """How deep an unfiltered search must be to cover these k results as well as it does its own.

    That is down to the last, or further if they crowd at the far end, where fewer are found.
    """
    if work.found < job.k:
        return LEAP * job.depth
    first, middle = key_score(i64(work.top)[0]), key_score(i64(work.top)[(job.k - 1) // 2])
    nearest, before_first, before_middle, before_last = first, 0.0, 0.0, 0.0
    for i in range(work.rival_count):
        value, weight = f32(work.rivals)[i], f32(work.weights)[i]
        nearest = min(nearest, value) if weight else nearest
        before_first += weight * (value < first)
        before_middle += weight * (value < middle)
        before_last += weight * (value < work.bound)
    if nearest > job.reach * (work.length if job.metric == IP else 1.0):
        return LEAP * job.depth
    crowded = (before_first + 2 * before_middle + before_last) / 2
    needed = job.k + math.floor(max(before_last, crowded))
    # Where the refused rows end at one distance, the results lie just past it on every side.
    walled = before_first > WALL * before_last
    if needed <= job.depth and walled and job.breadth and spares_breadth(job, work):
        work.walled = True
        return job.depth + 1
    return min(needed, LEAP * job.depth)
