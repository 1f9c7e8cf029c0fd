"""From a query to the buckets that it probes.

The router gives each bucket a cost, linear in the projected query: minus the log of the bucket's
share of the query's neighbours, per row that it holds. It is searched like a small index of its
own: groups of buckets first, then 4-bit codes of the buckets' weights, then the weights.
"""

import math
from typing import Any

from hashindex.metrics import IP
from hashindex.scan.blocks import make_tables, queue, scan
from hashindex.scan.compiling import inner
from hashindex.scan.masks import holds_admitted
from hashindex.scan.records import BIG, SEARCH
from hashindex.scan.select import REAL, cutoff, key_score, make_key, pick, sort_keys
from hashindex.scan.simd import (
    f32,
    floats,
    i32,
    i64,
    load_floats,
    minimum,
    multiply_add,
    rough_exp,
    smallest,
    store,
    total,
)
from hashindex.scan.tables import affine, products, quantise

SHORTLIST = 16  # buckets whose shares stand for the whole distribution


@inner
def project(job: Any, work: Any, model: Any) -> None:
    """Centre and scale the query, and take its principal components into work.projected."""
    if job.metric == IP:  # only its direction matters
        unit, weight = floats(1 / max(work.length, 1e-36)), floats(0.0)
    else:
        unit, weight = floats(model.unit), floats(-1.0)
    for at in range(0, 4 * job.dim, 64):
        centred = multiply_add(load_floats(model.mean + at), weight, load_floats(work.query + at))
        store(work.shifted + at, centred * unit)
    step = quantise(work.shifted, job.dim, work.shorts, True)
    size, width = model.projection_bytes, model.width
    products(work, model.projection, size, job.dim, work.counting, width, work.shorts)
    affine(work, width, step, work.projected, 0.0)


@inner
def score(work: Any, model: Any, table: int, rows: int, count: int, out: int) -> None:
    """Apply the listed rows of one of the model's tables to the projected query."""
    products(work, table, model.row_bytes, model.width, rows, count, work.projected_shorts)
    affine(work, count, work.projected_step, out, BIG)


@inner
def shortlist(work: Any, model: Any, scores: int, blocks: int, limit: float, count: int) -> int:
    """Append the buckets whose rough score is within a limit to work.buckets, with true costs."""
    picks, buckets, listed = i32(work.picks), i32(work.buckets), i32(work.block_list)
    end = count
    for i in range(pick(scores, blocks, limit, work.picks)):
        at = picks[i]
        f32(work.estimates)[at] = f32(work.hopes)[at] = BIG  # never to be listed again
        buckets[end] = i32(model.members)[16 * listed[at >> 4] + (at & 15)]
        end += (buckets[end] >= 0) & (buckets[end] < model.buckets)
    rows = work.buckets + 4 * count
    score(work, model, model.router, rows, end - count, work.costs + 4 * count)
    return end


@inner
def allowance(job: Any, work: Any, model: Any, count: int) -> tuple[float, float]:
    """The best cost on the shortlist, and what to add to a threshold to get this query's limit."""
    sizes, buckets = f32(work.scales), i32(work.buckets)
    for i in range(count):
        sizes[i] = f32(model.sizes)[buckets[i]]
    store(work.scales + 4 * count, floats(0.0))
    least = floats(BIG)
    for at in range(0, 4 * count, 64):
        least = minimum(load_floats(work.costs + at), least)
    best = smallest(least)
    mass = moment = floats(0.0)
    for at in range(0, 4 * count, 64):
        gap = minimum(load_floats(work.costs + at) - floats(best), floats(60.0))
        share = rough_exp(floats(0.0) - gap) * load_floats(work.scales + at)
        mass, moment = mass + share, multiply_add(share, gap, moment)
    log_mass = math.log(total(mass))
    entropy = log_mass + total(moment) / total(mass)  # over rows, not buckets
    return best, best - log_mass + job.caution * entropy


@inner
def take_projection(work: Any, model: Any) -> None:
    """Make ready to score the query in work.projected."""
    work.projected_step = quantise(work.projected, model.width, work.projected_shorts, True)
    make_tables(work, model)


@inner
def likeliest(work: Any, model: Any, groups: int) -> tuple[int, int]:
    """Scan the best groups and shortlist their best buckets: how many blocks, and buckets."""
    score(work, model, model.group_router, work.counting, model.groups, work.costs)
    vectors = (model.groups + 15) >> 4
    limit = cutoff(work, work.costs, vectors, groups) if groups < model.groups else REAL
    picks, costs, blocks = i32(work.picks), f32(work.costs), 0
    for i in range(pick(work.costs, vectors, limit, work.picks)):
        group = picks[i]
        blocks = queue(work, blocks, model.spans + 8 * group, costs[group], model.router_error)
    scan(work, model.blocks, model.parts, 0, blocks)
    limit = cutoff(work, work.estimates, blocks, SHORTLIST)
    return blocks, shortlist(work, model, work.estimates, blocks, limit, 0)


@inner
def route(job: Any, work: Any, model: Any) -> int:
    """List the buckets to probe in work.probed, and their keys, by surprise, in work.sorted."""
    blocks, count = likeliest(work, model, job.groups)
    return choose(job, work, model, blocks, count)


@inner
def spares_breadth(job: Any, work: Any) -> bool:
    """A query that is far from the admitted rows finds them on one side, so it need not look all
    round, unless it turns out to be walled in (see `depth`).
    """
    return job.fewest > 0 and job.deeper > 0 and not work.walled


@inner
def choose(job: Any, work: Any, model: Any, blocks: int, count: int) -> int:
    """The rest of a `route`, after `likeliest`."""
    picks, costs = i32(work.picks), f32(work.costs)
    best, shift = allowance(job, work, model, count)
    keys, buckets, probed = i64(work.sorted), i32(work.buckets), i32(work.probed)
    if job.probes:
        if job.probes > SHORTLIST // 2:
            limit = cutoff(work, work.estimates, blocks, job.probes + job.probes // 4)
            count = shortlist(work, model, work.estimates, blocks, limit, count)
        limit = cutoff(work, work.costs, (count + 15) >> 4, job.probes)
        chosen = pick(work.costs, (count + 15) >> 4, limit, work.picks)
    else:
        limit, chosen = max(best, job.threshold + shift), 0
        enough = max(2.0 * job.depth, job.fewest)
        breadth = 0.0 if spares_breadth(job, work) else job.breadth
        for attempt in range(16):  # widen until the buckets hold enough rows to choose from
            count = shortlist(work, model, work.hopes, blocks, limit, count)
            chosen = pick(work.costs, (count + 15) >> 4, limit, work.picks)
            rows = useful = 0.0
            for i in range(chosen):
                size = f32(model.sizes)[buckets[picks[i]]]
                rows += size
                if job.fewest == 0 or holds_admitted(job, buckets[picks[i]]):
                    useful += size
            short = max(breadth / rows, enough / useful)
            if short <= 1:
                break
            limit += min(max(math.log(short), 0.25), 1.0) * 1.6**attempt
    for i in range(chosen):
        probed[i] = buckets[picks[i]]
    if job.probes or job.mode != SEARCH:
        for i in range(chosen):
            i64(work.estimates)[i] = make_key(costs[picks[i]] - shift, probed[i])
        sort_keys(work.estimates, chosen, work.sorted)
        chosen = min(chosen, job.probes) if job.probes else chosen
        for i in range(chosen):
            probed[i] = keys[i] & 0xFFFFFFFF
    return chosen


@inner
def report(work: Any, count: int, width: int, buckets: int, surprises: int) -> None:
    """Write out the last route: -1 and infinity past its end."""
    for i in range(width):
        i64(buckets)[i] = i32(work.probed)[i] if i < count else -1
        f32(surprises)[i] = key_score(i64(work.sorted)[i]) if i < count else math.inf
