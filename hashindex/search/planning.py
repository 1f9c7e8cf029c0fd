"""How hard a search should try: its escalation schedule, from the calibration and the filter.

A schedule is an array of plans in order of depth. Each query starts at one, and moves on while its
results lie deeper than the plan covers. Past the last plan, the query is answered exactly.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from hashindex.kernels.language import address, dtype_of
from hashindex.kernels.records import Plan
from hashindex.search.selection import Selection, is_clustered
from hashindex.state.fitted_hasher import MAX_PROBES
from hashindex.state.operating_points import (
    COST,
    GUARD,
    LOWER_BOUND,
    MIN_ENTRIES,
    PROBES,
    SCANNED,
    Calibration,
    as_plan,
)
from hashindex.state.snapshot import Snapshot

DEPTH_STEP = 1.25  # from one plan to the next
DEEP_DISCOUNT = 2  # a deep plan is priced as if it reranked even filtered-out candidates
FAR = 3  # times the depth that the allowed share explains: beyond, a query is far from allowed rows
FAR_GROWTH = 0.6  # a far query scans as much as this power of that multiple would
PROBES_RECALL = 0.99  # with `probes`, the margin is this recall's, so little in the buckets is lost
# A route is extended if the less likely half of its buckets holds more of the candidates than the
# square root of this times the misses allowed. With less, ordinary queries pay for it.
LATE_FACTOR = 2.5

find_point = functools.lru_cache(maxsize=256)(Calibration.find_point)


def as_plans(*plans: Plan) -> np.ndarray:
    return np.array(list(plans), dtype_of(Plan))


def as_schedule(plans: np.ndarray | Plan | None, k: int) -> np.ndarray:
    if isinstance(plans, Plan):
        return as_plans(plans._replace(depth=max(k, plans.depth)))
    return as_plans() if plans is None else plans


def make_plan(calibration: Calibration, point: np.ndarray, depth: int) -> Plan:
    # Points are measured without the self-check, the guard and the shifts. With those on, plans
    # would probe less, and queries unlike the rows were measured to lose by that.
    shifts: Any = address(calibration.get_shifts(depth))
    misses = 1 - point[LOWER_BOUND]
    late = math.sqrt(LATE_FACTOR * misses)
    plan = as_plan(point)._replace(
        miss_rate=misses, max_late_share=late, guard=point[GUARD], shifts=shifts
    )
    return plan._replace(depth=max(plan.depth, depth), min_entries=point[MIN_ENTRIES])


@functools.lru_cache(maxsize=64)
def _list_plans(
    calibration: Calibration, k: int, recall: float, bits: int
) -> tuple[np.ndarray, ...]:
    """Plans from depth k on, for up to 2**bits rows; what each scans; and what each costs."""
    plans, points, depth = [], [np.zeros(MIN_ENTRIES + 1)], k
    while depth < 2**bits and points[-1][COST] < DEEP_DISCOUNT * 2**bits:
        # A search counts only the filtered-out rows that it finds, and finds fewest at the far end.
        covered = k + round((depth - k) / max(recall, 0.5) ** 2)
        point = calibration.find_point(covered, recall)
        if point is not None and point[PROBES] <= MAX_PROBES:
            plan = make_plan(calibration, point, covered)
            plans.append(plan._replace(depth=depth) if plan.depth == covered else plan)
            points.append(point)
        depth = math.ceil(DEPTH_STEP * depth)
    return as_plans(*plans), *np.array(points)[1:, [SCANNED, COST]].T


class Schedule(NamedTuple):
    plans: np.ndarray
    """With none, every query is answered exactly."""
    start: int = 0
    """The plan that the filter's overall share calls for. With masks the kernel can tell better
    from each query's own buckets, so there may be shallower ones before it."""


EXACT = Schedule(as_plans())


def schedule_by_recall(
    snapshot: Snapshot, calibration: Calibration | None, k: int, recall: float, selection: Selection
) -> Schedule:
    recall /= max(snapshot.ceiling(k), 1e-9)
    depth, allowed = _expect_depth(snapshot, k, selection), selection.count
    if not (depth and calibration and recall < 1):
        return EXACT
    point, bitmaps = find_point(calibration, depth, recall), selection.bitmaps
    if point is None or point[COST] > allowed or point[PROBES] > MAX_PROBES:
        return EXACT
    # If a few allowed rows lie together, most queries are far from them, and would come to exact
    # search after all. So only a much cheaper plan is worth trying first.
    scarce = allowed < 0.2 * snapshot.firsts[-1] and point[COST] > allowed // 4
    if bitmaps and scarce and is_clustered(snapshot, bitmaps[0]):
        return EXACT
    # Rounded sizes let a schedule outlast the adds and removes that come between searches.
    sizes = _round_down(int(snapshot.firsts[-1])), _round_down(allowed)
    filtered = bitmaps is not None or selection.starts is not None
    return _make_schedule(calibration, k, recall, depth, *sizes, filtered, bool(selection.masks))


def _round_down(count: int) -> int:
    """To six binary digits."""
    dropped = max(count.bit_length() - 6, 0)
    return count >> dropped << dropped


def schedule_by_probes(
    snapshot: Snapshot, calibration: Calibration | None, k: int, probes: int, selection: Selection
) -> Schedule:
    """Only a query that finds fewer than k rows goes on, each time to twice the buckets."""
    plans, depth = [], _expect_depth(snapshot, k, selection)
    while depth and probes <= (snapshot.model.buckets if snapshot.model else MAX_PROBES):
        point = find_point(calibration, depth, PROBES_RECALL) if calibration else None
        margin = 4.0 if point is None else as_plan(point).margin
        plans.append(Plan(margin=margin + 0.5, probes=probes, depth=depth, checks_depth=False))
        probes, depth = 2 * probes, 4 * depth if 4 * depth < snapshot.firsts[-1] else 0
    return Schedule(as_plans(*plans))


def _expect_depth(snapshot: Snapshot, k: int, selection: Selection) -> int:
    """The unfiltered rank by which k allowed rows are all but sure; or 0 if buckets cannot help."""
    share = selection.count / snapshot.firsts[-1]
    depth = math.ceil((k + 2.5 * math.sqrt(k * (1 - share))) / share)
    return depth if depth < snapshot.firsts[-1] and any(s.buckets for s in snapshot.segments) else 0


@functools.lru_cache(maxsize=256)
def _make_schedule(
    calibration: Calibration,
    k: int,
    recall: float,
    depth: int,
    rows: int,
    allowed: int,
    filtered: bool,
    masked: bool,
) -> Schedule:
    """The plan for this depth, and the deeper ones that are cheaper than exact search.

    A query whose results lie far deeper than the allowed share explains is among filtered-out
    rows, or unlike any. The router still ranks the buckets well, but takes them all for less
    likely than any threshold allows, so the query must also scan enough of them.
    """
    point = find_point(calibration, depth, recall)
    assert point is not None
    first = as_plans(make_plan(calibration, point, depth))
    plans, scanned, costs = _list_plans(calibration, k, recall, rows.bit_length())
    if not len(plans):
        return Schedule(first)
    plans, usual = plans.copy(), k * rows / allowed
    beyond = plans["depth"] / usual
    least = np.interp(usual * beyond**FAR_GROWTH, plans["depth"], scanned) * (beyond > FAR)
    max_cost: float
    if filtered:
        plans["min_allowed_entries"], max_cost = least, DEEP_DISCOUNT * allowed
    else:
        # Only out-of-distribution queries escalate, and most of those end in exact search anyway.
        plans["min_entries"], max_cost = np.maximum(plans["min_entries"], least), rows / 4
    # Deep plans were measured on few queries, whose farthest is less far.
    plans["ood_radius"] = np.maximum.accumulate(plans["ood_radius"])
    plans = plans[(costs <= max_cost) & (plans["depth"] < rows)]
    deeper = plans["depth"] > first["depth"]
    if masked and not deeper.all():
        return Schedule(plans, min(int((plans["depth"] < first["depth"]).sum()), len(plans) - 1))
    return Schedule(np.concatenate([first, plans[deeper]]))
