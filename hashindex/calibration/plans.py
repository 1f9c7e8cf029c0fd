"""The plans that a sweep tries, in order of effort.

A neighbour is missed if its group is not opened, if its bucket is not probed, or if its code is
not picked. Each plan balances the three, so that one more neighbour found would cost the same at
any of them.
"""

from collections.abc import Callable, Iterator

import numpy as np

from hashindex.calibration.trace import Trace
from hashindex.kernels.records import ALL_GROUPS, Plan
from hashindex.search.costs import entry_bytes, scan_bytes
from hashindex.state.fitted_hasher import MAX_PROBES, Hashing

# Finer grids give a search less surplus recall, and a build more to measure.
ROUTING_MISSES = np.geomspace(0.45, 0.001, 13)
MARGINS = np.sinh(np.arange(-1, 12) / 2.4)  # from -0.4 to 49, in ever longer steps
PROBES_STEP = 1.6
SPARE_GROUPS = 1.2  # times as many as the sample needed: the next queries will need others
UNSEEN_LOSS = 0.001  # of recall: a sample does not show so small a loss
MAX_MARGIN_LOSS = 0.04  # while more is lost than this, wider margins are tried
# Of the threshold. They lengthen, since a router's costs rise unforeseeably beyond the trace.
FURTHER_STEPS = np.maximum(2.0 ** np.arange(-2, 7), 1)

type Candidate = tuple[Plan, np.ndarray | None]
"""With the share of each query's neighbours that its threshold reaches, if that is known."""
type TryMargin = Callable[[Plan], tuple[float, float]]
"""Gives a plan's recall, and the bytes that it reranks for each query."""


def list_region_plans(hashing: Hashing) -> Iterator[Candidate]:
    probes, most = 1, min(MAX_PROBES, 2 ** (hashing.hasher.bits or 64))
    while probes < most:
        yield Plan(probes=probes), None
        probes = round(probes * PROBES_STEP)
    yield Plan(probes=most), None


def list_learned_plans(trace: Trace, try_margin: TryMargin, stride: int) -> Iterator[Candidate]:
    """For every `stride`-th of the routing misses, and then for more than the trace shows."""
    model, allowance = trace.model, Plan().entropy_weight * trace.entropies
    needs, routes = trace.needed - allowance, trace.thresholds - allowance
    known = routes[np.isfinite(routes)]
    thresholds = np.quantile(needs, 1 - ROUTING_MISSES, method="higher")
    thresholds = thresholds[: max((thresholds < np.inf).sum(), 2)]
    thresholds = thresholds.clip(known.min(initial=0), known.max(initial=0)) + 1e-3
    scanned = [trace.count_entries(threshold + allowance) / len(routes) for threshold in thresholds]
    # What it is worth paying for each unit of recall, from the slope of the routing curve.
    slopes = -np.gradient(scanned) / np.gradient(ROUTING_MISSES[: len(thresholds)])
    prices = np.maximum.accumulate(slopes) * scan_bytes(model)

    middle = thresholds[len(thresholds) // 2]
    margins, losses, reranking = _measure_margins(middle, (needs <= middle).mean(), try_margin)
    counts = np.arange(1, trace.group_ranks.max() + 2)
    group_size = model.buckets / len(model.groups.spans)
    opening = counts * group_size * entry_bytes(model.codebook.subquantizers) / 2
    plan = Plan()
    for threshold, price in zip(thresholds[::stride], prices[::stride], strict=True):
        ranks = np.bincount(trace.group_ranks[needs <= threshold], minlength=len(counts))
        unopened = (ranks.sum() - ranks.cumsum()) / needs.size
        groups = int(SPARE_GROUPS * counts[np.argmin(opening + price * unopened)]) + 1
        last, plan = plan, Plan(threshold, groups, margins[np.argmin(reranking + price * losses)])
        if plan != last:  # the best bucket alone may be enough for the first few
            yield plan, ((needs <= threshold) | trace.tied).mean(axis=1)
    for step in FURTHER_STEPS:
        plan = Plan(plan.threshold + step, ALL_GROUPS, plan.margin + step / 2)
        yield plan, None


def _measure_margins(threshold: float, reachable: float, measure: TryMargin) -> list[np.ndarray]:
    """Margins, the recall that each loses, and the bytes that it reranks."""
    tried: list[tuple[float, float]] = []
    for margin in MARGINS:
        tried.append(measure(Plan(threshold, margin=margin)))
        level = margin > 1 and tried[-1][0] - tried[-2][0] < UNSEEN_LOSS
        if level and tried[-1][0] > reachable - MAX_MARGIN_LOSS:
            break
    (recalls, reranked), steps = np.array(tried).T, np.arange(len(tried))
    losses = np.minimum.accumulate(recalls.max() - recalls) + UNSEEN_LOSS / (steps + 1)
    fine = np.linspace(0, steps[-1], 5 * steps[-1] + 1)
    curves = (np.exp(np.interp(fine, steps, np.log(y + 1e-9))) for y in (losses, reranked))
    return [np.interp(fine, steps, MARGINS[steps]), *curves]
