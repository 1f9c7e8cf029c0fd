"""From a query to the buckets that it probes: the coarse quantizer.

The router gives each bucket a cost, linear in the projected query: minus the log of the bucket's
share of the query's neighbours, per row that it holds. It is searched like a small index of its
own: groups of buckets first, then 4-bit codes of the buckets' weights, then the weights.

A bucket is probed if it passes the plan's threshold, or its *guard*. The guard is a second
threshold for queries unlike the rows. It allows more for the router's entropy, and it has a softmax
temperature: linear costs grow apart as a query moves away from the rows, so the router gets surer
just where the neighbours spread over more buckets. The temperature is the query's *offset*, its
distance from its best bucket's centre over the root mean square of that bucket's rows'.
"""

import math

from hashindex.core.constants import HAMMING, IP
from hashindex.kernels.bits import unpack_query
from hashindex.kernels.blocks import (
    make_lookup_tables,
    member_at,
    queue_list,
    scan_blocks,
    sum_squared_scales,
)
from hashindex.kernels.distances import dot, length
from hashindex.kernels.language import Ptr, f32, i32, kernel, u8
from hashindex.kernels.masks import holds_allowed
from hashindex.kernels.records import (
    ALL_GROUPS,
    BIG,
    FLOAT32,
    GUARD_ENTROPY_WEIGHT,
    NO_GUARD,
    Job,
    ModelView,
)
from hashindex.kernels.scratch import Scratch
from hashindex.kernels.select import MAX_SCORE, find_cutoff, key_number, make_key, pick, sort_keys
from hashindex.kernels.simd import (
    as_u8,
    floats,
    load_floats,
    minimum,
    multiply_add,
    rough_exp,
    smallest,
    store,
    total,
)
from hashindex.kernels.tables import apply_rows, quantize_to_digits

SHORTLIST = 16  # buckets whose probabilities stand for the router's whole distribution
MAX_STRETCH = 16  # the direction of a query that is shorter still may be mere rounding
RADIUS_ENTRIES = 128  # of a list, that its radius is measured on


@kernel
def project(job: Job, scratch: Scratch, model: ModelView) -> None:
    """Centre and scale the query, and take its principal components into scratch.projected."""
    if job.metric == HAMMING:
        unpack_query(scratch, job.dim)
    if job.metric == IP:  # only its direction matters
        scale, weight = floats(1 / max(scratch.length, 1e-36)), floats(0.0)
    else:
        scale, weight = floats(model.scale), floats(-1.0)
    for j in range(0, job.dim, 16):
        centred = multiply_add(load_floats(model.mean + j), weight, load_floats(scratch.query + j))
        store(scratch.centred + j, centred * scale)
    digits, out, count = scratch.centred_digits, scratch.projected, model.reduced_dim
    quantize_to_digits(scratch.centred, job.dim, digits)
    size, rows = model.projection_bytes, scratch.identity
    apply_rows(scratch, model.projection, size, job.dim, rows, count, digits, out)
    store(out + count, floats(0.0))


@kernel
def quantize_projected(scratch: Scratch, model: ModelView) -> None:
    quantize_to_digits(scratch.projected, model.reduced_dim, scratch.projected_digits)


@kernel
def measure_length(model: ModelView, point: Ptr[f32]) -> float:
    return length(as_u8(point), FLOAT32, model.reduced_dim, model.origin, -1.0)


@kernel
def prepare_scoring(scratch: Scratch, model: ModelView) -> None:
    """Derive from scratch.projected what tables and blocks are multiplied with."""
    quantize_projected(scratch, model)
    make_lookup_tables(scratch, model)
    scratch.stretch = 1.0
    if model.shortest:
        scratch.stretch = min(
            model.shortest / measure_length(model, scratch.projected), MAX_STRETCH
        )
    for j in range(0, model.reduced_dim if scratch.stretch > 1 else 0, 16):
        store(scratch.unstretched + j, load_floats(scratch.projected + j))


@kernel
def aim(scratch: Scratch, model: ModelView, at_router: bool) -> None:
    """Lengthen for the router a query that is shorter than the rows, or restore it for the scan.

    Rows often have one length, and a mean of them is shorter. The router has learned nothing about
    such points. But among rows of one length, a query has the same neighbours at any length.
    """
    if scratch.stretch > 1:
        gain = floats(scratch.stretch - 1 if at_router else 0.0)
        for j in range(0, model.reduced_dim, 16):
            point = load_floats(scratch.unstretched + j)
            ray = point - load_floats(model.origin + j)
            store(scratch.projected + j, multiply_add(ray, gain, point))
        quantize_projected(scratch, model)
        make_lookup_tables(scratch, model)


@kernel
def score_rows(
    scratch: Scratch, model: ModelView, table: Ptr[u8], rows: Ptr[i32], count: int, out: Ptr[f32]
) -> None:
    """Apply the listed rows of one of the model's tables to the projected query."""
    digits = scratch.projected_digits
    apply_rows(scratch, table, model.row_bytes, model.reduced_dim, rows, count, digits, out)
    store(out + count, floats(BIG))


@kernel
def extend_shortlist(scratch: Scratch, model: ModelView, scores: Ptr[f32], limit: float) -> None:
    """Add the buckets whose coded score is within a limit."""
    scan, positions, buckets = scratch.router_scan, scratch.positions, scratch.shortlist
    begin = end = scratch.shortlisted
    for i in range(pick(scores, scratch.router_blocks, limit, positions)):
        scan.estimates[positions[i]] = scan.lower_bounds[positions[i]] = BIG  # list it only once
        buckets[end] = member_at(scan, model.members, positions[i])
        end += (buckets[end] >= 0) & (buckets[end] < model.buckets)
    score_rows(scratch, model, model.router, buckets + begin, end - begin, scratch.costs + begin)
    scratch.shortlisted = end


@kernel
def pick_shortlisted(scratch: Scratch, limit: float) -> int:
    return pick(scratch.costs, (scratch.shortlisted + 15) >> 4, limit, scratch.positions)


@kernel
def open_groups(scratch: Scratch, model: ModelView, groups: int) -> None:
    """Scan the best groups that are not open yet, until so many are."""
    scan, costs, positions = scratch.router_scan, scratch.group_costs, scratch.positions
    if groups <= scratch.open_groups:
        return
    vectors, begin, limit = (model.groups + 15) >> 4, scratch.router_blocks, MAX_SCORE
    if groups < model.groups:
        limit = find_cutoff(scratch, costs, vectors, groups - scratch.open_groups)
    count, end = pick(costs, vectors, limit, positions), begin
    for i in range(count):
        group = positions[i]
        end = queue_list(scan, end, model.spans[group], costs[group], model.router_error)
        costs[group] = BIG
    scan_blocks(scratch, scan, model.blocks, model.subquantizers, begin, end)
    scratch.open_groups, scratch.router_blocks = scratch.open_groups + count, end


@kernel
def shortlist_best(scratch: Scratch, model: ModelView, count: int) -> None:
    estimates = scratch.router_scan.estimates
    limit = find_cutoff(scratch, estimates, scratch.router_blocks, count)
    extend_shortlist(scratch, model, estimates, limit)


@kernel
def start_route(scratch: Scratch, model: ModelView, groups: int) -> None:
    """Open so many groups, and shortlist their best buckets."""
    aim(scratch, model, True)
    scratch.open_groups = scratch.router_blocks = scratch.shortlisted = 0
    costs = scratch.group_costs
    score_rows(scratch, model, model.group_router, scratch.identity, model.groups, costs)
    open_groups(scratch, model, groups)
    shortlist_best(scratch, model, SHORTLIST)


@kernel
def measure_offset(job: Job, scratch: Scratch, bucket: Ptr[i32]) -> float:
    """At least 1. The bucket's radius is read from the scales of its entries' codes."""
    model, squares, entries = job.model, 0.0, 0
    for number in range(job.segment_count):
        segment = job.segments[number]
        if segment.blocks:
            span = segment.spans[bucket[0]]
            size = min(span.size, RADIUS_ENTRIES)
            squares += sum_squared_scales(segment.blocks, model.subquantizers, span.start, size)
            entries += size
    score_rows(scratch, model, model.centres, bucket, 1, scratch.centre_scores)
    square = dot(as_u8(scratch.projected), FLOAT32, model.reduced_dim, scratch.projected)
    square += scratch.centre_scores[0] + (model.shortest * max(1 - 1 / scratch.stretch, 0.0)) ** 2
    offset = math.sqrt(square * entries / squares) / model.radius_per_scale
    return offset if 1 < offset < BIG else 1.0  # a bucket of identical rows has no radius


@kernel
def normalize_costs(scratch: Scratch, model: ModelView) -> tuple[float, float]:
    """The best cost on the shortlist, and the softmax's log-normalizer. Sets scratch.entropy."""
    sizes, costs, count = scratch.sizes, scratch.costs, scratch.shortlisted
    for i in range(count):
        sizes[i] = model.sizes[scratch.shortlist[i]]
    store(sizes + count, floats(0.0))
    least = floats(BIG)
    for i in range(0, count, 16):
        least = minimum(load_floats(costs + i), least)
    best = smallest(least)
    mass = moment = floats(0.0)
    for i in range(0, count, 16):
        gap = minimum(load_floats(costs + i) - floats(best), floats(60.0))
        share = rough_exp(floats(0.0) - gap) * load_floats(sizes + i)
        mass, moment = mass + share, multiply_add(share, gap, moment)
    log_mass = math.log(total(mass))
    scratch.entropy = log_mass + total(moment) / total(mass)  # over rows, not buckets
    return best, best - log_mass


@kernel
def waives_min_entries(job: Job, scratch: Scratch) -> bool:
    """Whether a filtered query may scan fewer entries than an unfiltered one of its depth. The
    allowed rows usually lie to one side of it, in few buckets. If they surround it instead,
    filter_depth.py notices that afterwards, and sets scratch.excluded_ball.
    """
    can_escalate = scratch.step + 1 < job.plan_count and not scratch.excluded_ball
    return can_escalate and job.plans[scratch.step].min_allowed_entries > 0


@kernel
def pick_by_threshold(job: Job, scratch: Scratch, limit: float) -> int:
    """Put the shortlist's buckets that are within a limit in scratch.positions. The limit rises
    until they hold enough rows to choose from.
    """
    plan, model, positions, chosen = job.plans[scratch.step], job.model, scratch.positions, 0
    # Twice the depth, since a row has about two entries.
    min_allowed = max(2.0 * plan.depth, plan.min_allowed_entries)
    min_entries = 0.0 if waives_min_entries(job, scratch) else plan.min_entries
    for attempt in range(16):
        extend_shortlist(scratch, model, scratch.router_scan.lower_bounds, limit)
        chosen = pick_shortlisted(scratch, limit)
        entries = allowed = 0.0
        for i in range(chosen):
            bucket = scratch.shortlist[positions[i]]
            entries += model.sizes[bucket]
            if plan.min_allowed_entries == 0 or holds_allowed(job, bucket):
                allowed += model.sizes[bucket]
        shortfall = max(min_entries / entries, min_allowed / allowed)
        if shortfall <= 1:
            break
        # Entries grow about e-fold for each unit of cost. Steps lengthen, to cross wide gaps.
        limit += min(max(math.log(shortfall), 0.25), 1.0) * 1.6**attempt
    return chosen


@kernel
def choose_buckets(job: Job, scratch: Scratch, probes: int) -> int:
    """After `start_route`, list the buckets to probe in scratch.probed, and count them: so many
    `probes`, or if that is 0, those that the plan's thresholds admit. They are in order of negative
    log-probability, which is in their keys in scratch.sorted_route.
    """
    plan, model = job.plans[scratch.step], job.model
    positions, costs, probed = scratch.positions, scratch.costs, scratch.probed
    best, normalizer = normalize_costs(scratch, model)
    shift = normalizer + plan.entropy_weight * scratch.entropy
    scratch.offset, extra = 1.0, 0.0
    if pick_shortlisted(scratch, best):
        bucket = scratch.shortlist + positions[0]
        if plan.shifts:
            extra = plan.shifts[bucket[0]]
        if plan.guard > NO_GUARD and model.radius_per_scale:
            scratch.offset = measure_offset(job, scratch, bucket)
            # Even at their length, a short query is unlike the rows: it scans up to e times more.
            extra += min(2 * (scratch.stretch - 1), 1.0) if scratch.stretch > 1 else 0.0
    if probes:
        if probes > SHORTLIST // 2:
            shortlist_best(scratch, model, probes + probes // 4)
        limit = find_cutoff(scratch, costs, (scratch.shortlisted + 15) >> 4, probes)
        chosen = pick_shortlisted(scratch, limit)
    else:
        # The guard admits a bucket if best + (cost - best) / offset passes it as a threshold.
        gap = max(plan.guard + normalizer + GUARD_ENTROPY_WEIGHT * scratch.entropy - best, 0.0)
        usual = plan.threshold + shift
        limit = max(min(best + gap * scratch.offset, MAX_SCORE), usual) + extra
        if limit > usual:  # the buckets within a limit lie in e times the groups for each unit
            open_groups(scratch, model, int(min(plan.groups * math.exp(limit - usual), ALL_GROUPS)))
        chosen = pick_by_threshold(job, scratch, limit)
    for i in range(chosen):
        bucket = scratch.shortlist + positions[i]
        scratch.route_keys[i] = make_key(costs[positions[i]] - shift, bucket[0])
    sort_keys(scratch.route_keys, chosen, scratch.sorted_route)
    chosen = min(chosen, probes) if probes else chosen
    for i in range(chosen):
        probed[i] = key_number(scratch.sorted_route[i])
    return chosen


@kernel
def route(job: Job, scratch: Scratch) -> int:
    plan = job.plans[scratch.step]
    start_route(scratch, job.model, plan.groups)
    return choose_buckets(job, scratch, plan.probes)


@kernel
def route_further(job: Job, scratch: Scratch, probes: int) -> int:
    """Go on from a route of so many probes to one of twice as many, in twice the groups."""
    aim(scratch, job.model, True)
    open_groups(scratch, job.model, 2 * scratch.open_groups)
    return choose_buckets(job, scratch, 2 * probes)
