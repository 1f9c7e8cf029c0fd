"""Whether a query's estimates were good enough for the candidates that it reranked.

A plan's margin is calibrated on ordinary queries. For one that varies along directions which the
projection drops, or which the codebook serves badly, estimates are much further off. Reranking
shows this at no extra cost, since it gives each candidate's true score beside its estimate.

Taking those errors as normal gives each entry that was left out a chance of beating the last
result. While the chances add up to more than the recall allows, the search reranks more.
"""

import math

from hashindex.core.constants import COSINE, IP
from hashindex.kernels.language import Ptr, f32, inlined, kernel
from hashindex.kernels.records import Job
from hashindex.kernels.scratch import Scratch
from hashindex.kernels.select import MAX_SCORE
from hashindex.kernels.simd import (
    at_most,
    count_ones,
    floats,
    load_floats,
    maximum,
    minimum,
    total,
    where_set,
)

MIN_CANDIDATES = 12  # to measure a spread on, even for a smaller k
SMALL_SAMPLE = 3  # a deviation is widened by this over the sample's size, as Student's t is
REACH = 3.2  # deviations: (1 - z / REACH)**3 / 2 is within 0.01 of the normal tail beyond z
AIM = 0.5  # of the misses allowed, for the next pass, so that it seldom falls short again
BISECTIONS = 3


@inlined
def score_terms(job: Job, scratch: Scratch) -> tuple[float, float]:
    """A distance d is d * (a + b * d) on the scale of the estimates, up to a constant for the
    query; as `Metric.as_scores`.
    """
    if job.metric == IP:
        return job.score_scale / max(scratch.length, 1e-36), 0.0
    square = job.score_scale * job.score_scale
    return (2 * square, 0.0) if job.metric == COSINE else (0.0, square)


@kernel
def note_errors(job: Job, scratch: Scratch, distances: Ptr[f32], count: int) -> None:
    """Of a segment's candidates, whose distances are now known or closely bounded."""
    (a, b), estimates, errors = score_terms(job, scratch), scratch.candidate_scores, scratch.errors
    # FAISS gives as many candidates from every segment, however far off, and their errors say
    # nothing of those near the bound.
    most = scratch.estimate_bound if job.preassigned else math.inf
    noted = scratch.error_count
    for i in range(count):
        if estimates[i] <= most:
            errors[noted] = distances[i] * (a + b * distances[i]) - estimates[i]
            scratch.noted_estimates[noted] = estimates[i]
            noted += 1
    scratch.error_count = noted


@kernel
def fit_errors(scratch: Scratch, k: int, last: float) -> tuple[float, float, float, float]:
    """Regress the true scores on the estimates. Gives both means, the slope and the deviation.

    The slope is 1 unless it is less by a standard error, as it is where the estimates are mostly
    noise. The deviation is on the side of rows that are nearer than they seemed. It is widened for
    a small sample, and for a long tail: one in which the `last` result's score, though it is the
    k-th of this sample, would seem rarer than that.
    """
    estimates, errors, count = scratch.noted_estimates, scratch.errors, scratch.error_count
    centre = mean = 0.0
    for i in range(count):
        centre, mean = centre + estimates[i], mean + errors[i]
    centre, mean = centre / count, mean / count
    xx, xy, yy = 1e-60, 0.0, 0.0
    for i in range(count):
        x, y = estimates[i] - centre, errors[i] - mean
        xx, xy, yy = xx + x * x, xy + x * y, yy + y * y
    fall = min(max(-xy / xx - math.sqrt(yy / xx / count), 0.0), 0.9)
    squares = worst = 0.0
    for i in range(count):
        below = min(errors[i] - mean + fall * (estimates[i] - centre), 0.0)
        squares, worst = squares + below * below, max(worst, -below)
    deviation = math.sqrt(2 * squares / (count - 1)) * (1 + SMALL_SAMPLE / count)
    if count > 2 * k:
        lead = min(worst, centre + mean - last)
        deviation = max(deviation, lead / REACH / (1 - (k / count) ** (1 / 3)))
    return centre, centre + mean, 1 - fall, deviation


@kernel
def count_picked(scratch: Scratch) -> int:
    """The allowed entries that became candidates, replicas included."""
    estimates, lower_bounds = scratch.bucket_scan.estimates, scratch.bucket_scan.lower_bounds
    bound, count = floats(scratch.estimate_bound), 0
    for at in range(0, 16 * scratch.run_ends[scratch.run_count], 16):
        allowed = at_most(load_floats(estimates + at), floats(MAX_SCORE))
        count += count_ones(allowed & at_most(load_floats(lower_bounds + at), bound))
    return count


@kernel
def count_missed(scratch: Scratch, bound: float, limit: float, reach: float) -> float:
    """How many of the scanned entries that `bound` leaves out are expected to beat the last result.

    One whose estimate is a share t of the reach below `limit` does so with a chance of t**3 / 2.
    """
    estimates, lower_bounds = scratch.bucket_scan.estimates, scratch.bucket_scan.lower_bounds
    chances, zero, inverse = floats(0.0), floats(0.0), floats(1 / reach)
    for at in range(0, 16 * scratch.run_ends[scratch.run_count], 16):
        t = (floats(limit) - load_floats(estimates + at)) * inverse
        t = minimum(maximum(t, zero), floats(2 ** (1 / 3)))
        picked = at_most(load_floats(lower_bounds + at), floats(bound))
        chances += where_set(picked, zero, t * t * t)
    return total(chances) / 2


@kernel
def measure_density(scratch: Scratch, centre: float) -> float:
    """Entries for each unit of estimate beyond the bound. They lie ever more densely, so this is
    twice the density of the candidates between the centre and the bound.
    """
    count, gaps = 0, 1e-30
    for i in range(scratch.error_count):
        if scratch.noted_estimates[i] >= centre:
            count, gaps = count + 1, gaps + scratch.estimate_bound - scratch.noted_estimates[i]
    return count * count / gaps


@kernel
def choose_bound(job: Job, scratch: Scratch) -> float:
    """scratch.estimate_bound if it took in enough entries, and otherwise one that would."""
    count, bound = scratch.error_count, scratch.estimate_bound
    allowed = job.k * job.plans[scratch.step].miss_rate
    if count < 2 or not allowed:
        return bound
    a, b = score_terms(job, scratch)
    last = scratch.bound * (a + b * scratch.bound)
    centre, mean, slope, deviation = fit_errors(scratch, job.k, last)
    reach = REACH * deviation / slope
    limit = centre + (last - mean) / slope + reach
    if not (bound < limit < MAX_SCORE and reach > 1e-30):
        return bound
    if job.preassigned:
        # FAISS reports nothing of the entries that it left out, so the chances are integrated.
        missed = measure_density(scratch, centre) * reach * ((limit - bound) / reach) ** 4 / 8
        return limit if missed > allowed else bound
    missed = count_missed(scratch, bound, limit, reach)
    if missed > allowed:
        # Replicas swell the count twice over: a row that is missed counts once for each, and a
        # row that was found counts for any that were not picked.
        allowed *= max(count_picked(scratch) / count, 1.0) ** 2
    if missed <= allowed:
        return bound
    low, high = bound, limit
    for _ in range(BISECTIONS):
        middle = (low + high) / 2
        enough = count_missed(scratch, middle, limit, reach) <= AIM * allowed
        low, high = (low, middle) if enough else (middle, high)
    # A wider bound must take in an entry, or the search might never end.
    return high if count_missed(scratch, high, limit, reach) < missed else bound
