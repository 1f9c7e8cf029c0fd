"""How deep a filtered search must go: a guess before it scans, and a check after.

A search's *depth* is the unfiltered rank of its k-th result. It needs the effort that an unfiltered
search would for that many results, so a job's plans are an escalation schedule of rising depths.
"""

import math

from hashindex.core.constants import COSINE, IP
from hashindex.kernels.language import kernel
from hashindex.kernels.masks import count_allowed
from hashindex.kernels.records import Job
from hashindex.kernels.route import (
    choose_buckets,
    open_groups,
    start_route,
    waives_min_entries,
)
from hashindex.kernels.scratch import Scratch
from hashindex.kernels.select import key_score

NEARLY_ALL = 0.9  # of the rows allowed: beyond this, a guess from the buckets does not pay
MIN_LOCAL_SHARE = 1 / 32  # of the filter's overall share: the least that a guess assumes
# A filter has removed a ball around the query if, of the filtered-out rows that are nearer than the
# last result, this share is nearer than the first too.
BALL_SHARE = 0.975
OOD_ESCALATION = 12  # times the depth: far from all rows, the router is surest and most wrong
MAX_ESCALATION = 4  # times the depth: after too shallow a pass, results seem deeper than they are


@kernel
def first_deep_enough(job: Job, step: int, depth: float) -> int:
    """The first plan, from this step on, that reaches a depth; or the last."""
    while step + 1 < job.plan_count and job.plans[step].depth < depth:
        step += 1
    return step


@kernel
def predict_depth(k: int, share: float) -> float:
    """The rank of the k-th allowed row, plus a standard deviation, if this share is allowed."""
    return (k + math.sqrt(k * max(1 - share, 0.0))) / share - 0.5


@kernel
def estimate_local_share(job: Job, scratch: Scratch) -> float:
    """The share of rows that the filter allows in the query's shortlisted buckets."""
    costs, count, best = scratch.costs, scratch.shortlisted, math.inf
    for i in range(count):
        best = min(best, costs[i])
    allowed, entries = 1e-9 * job.allowed_share, 1e-9
    for number in range(job.segment_count):
        segment = job.segments[number]
        for i in range(count if segment.masks else 0):
            span, chance = segment.spans[scratch.shortlist[i]], math.exp(best - costs[i])
            allowed += chance * count_allowed(segment, span)
            entries += chance * span.size
    return max(allowed / entries, MIN_LOCAL_SHARE * job.allowed_share)


@kernel
def route_at_likely_depth(job: Job, scratch: Scratch) -> int:
    """Set scratch.step to the plan that is likely to be deep enough, and route by it."""
    model, share = job.model, job.allowed_share
    step = first_deep_enough(job, 0, predict_depth(job.k, share)) if share else 0
    start_route(scratch, model, job.plans[step].groups)
    if 0 < share < NEARLY_ALL:
        step = first_deep_enough(job, 0, predict_depth(job.k, estimate_local_share(job, scratch)))
        open_groups(scratch, model, job.plans[step].groups)
    scratch.step = step
    return choose_buckets(job, scratch, job.plans[step].probes)


@kernel
def measure_depth(job: Job, scratch: Scratch) -> float:
    """How deep an unfiltered search must be to cover these k results as well as it does its own.

    That is down to the last, or further if they crowd at the far end, where fewer are found.
    """
    plan = job.plans[scratch.step]
    if scratch.found < job.k:
        return MAX_ESCALATION * plan.depth
    if not plan.checks_depth:
        return job.k
    first, middle = key_score(scratch.top[0]), key_score(scratch.top[(job.k - 1) // 2])
    nearest, before_first, before_middle, before_last = first, 0.0, 0.0, 0.0
    for i in range(scratch.reject_distance_count):
        value, weight = scratch.reject_distances[i], scratch.reject_weights[i]
        nearest = min(nearest, value) if weight else nearest
        before_first += weight * (value < first)
        before_middle += weight * (value < middle)
        before_last += weight * (value < scratch.bound)
    # The guard has allowed for the query's offset. A cosine distance is a square.
    allowance = scratch.offset * (scratch.offset if job.metric == COSINE else 1.0)
    if nearest > plan.ood_radius * (scratch.length if job.metric == IP else allowance):
        return OOD_ESCALATION * plan.depth
    crowded = (before_first + 2 * before_middle + before_last) / 2
    needed = job.k + math.floor(max(before_last, crowded))
    # Where the filtered-out rows end at one distance, the results lie just past it on every side.
    is_ball = before_first > BALL_SHARE * before_last
    if needed <= plan.depth and is_ball and plan.min_entries and waives_min_entries(job, scratch):
        scratch.excluded_ball = True
        return plan.depth + 1
    return min(needed, MAX_ESCALATION * plan.depth)
