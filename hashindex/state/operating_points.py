"""Operating points: search settings, each with its measured recall and cost."""

import math
from bisect import bisect_left
from dataclasses import dataclass

import numpy as np

from hashindex.core.part import Part, require, require_array
from hashindex.kernels.records import ALL_GROUPS, NO_GUARD, Plan

# The columns of an operating point. Those from THRESHOLD to OOD_RADIUS are a `Plan`'s fields.
COLUMNS = range(12)
K, LOWER_BOUND, MEASURED, THRESHOLD, GROUPS, MARGIN, PROBES, ENTROPY_WEIGHT = COLUMNS[:8]
OOD_RADIUS, SCANNED, COST, GUARD = COLUMNS[8:]
MIN_ENTRIES = len(COLUMNS)  # one more, that only an interpolated point has
ROUTING = [THRESHOLD, GROUPS, PROBES, ENTROPY_WEIGHT, OOD_RADIUS, SCANNED, COST, GUARD]
GROWTH = 0.9  # of the entries scanned, as a power of k. No set measured has needed more
MANY_QUERIES, WELL_MEASURED_K = 1000, 100
REGION_KS = 1, 10, 100


def _nines(recall: np.ndarray | float) -> np.ndarray:
    """Effort is close to linear in this."""
    return -np.log(1 - np.minimum(recall, 1 - 1e-9))


@dataclass(eq=False)
class Calibration(Part):
    """For each k, `points` are in order of effort. Each has a lower bound on its recall, a safe
    margin below the one measured, and a cost in rows of exact search.
    """

    points: np.ndarray
    queries: int
    """How many queries it was measured on."""
    tuned: bool
    """Whether they were the user's, or stored rows."""
    shifts: np.ndarray | None = None
    """Of the thresholds, for each of REGION_KS and each bucket; see calibration/regions.py."""

    def __post_init__(self) -> None:
        if np.shape(self.points)[1:] == (GUARD,):  # format 1 has no guards
            self.points = np.pad(self.points, ((0, 0), (0, 1)), constant_values=NO_GUARD)

    def find_point(self, k: int, recall: float) -> np.ndarray | None:
        """Interpolated for this recall; or None if only exact search is sure to reach it."""
        point = self._between(k, recall)
        # A row's very nearest is often a near-copy, which a query from elsewhere does not have.
        if point is not None and k < 10 and not self.tuned:
            floor = self._between(10, recall)
            if floor is not None:
                point[ROUTING] = np.maximum(point[ROUTING], floor[ROUTING])
        # Deeper than this, few queries were measured, and rows may have come since.
        if point is not None and k > WELL_MEASURED_K and self.queries < MANY_QUERIES:
            point[MIN_ENTRIES] = max(point[MIN_ENTRIES], point[SCANNED] / 2)
        return point

    def get_shifts(self, k: int) -> np.ndarray | None:
        return None if self.shifts is None else self.shifts[bisect_left(REGION_KS[:-1], k)]

    def _between(self, k: int, recall: float) -> np.ndarray | None:
        ks = np.array(sorted(set(self.points[:, K])))  # np.unique would import numpy.ma
        if not len(ks):
            return None
        above = ks[min(int(np.searchsorted(ks, k)), len(ks) - 1)]
        below = ks[max(int(np.searchsorted(ks, k, "right")) - 1, 0)]
        low, high = self._at(below, recall), self._at(above, recall)
        if k == above and high is None and k < ks[-1]:  # nearer neighbours are the easier to find
            return self._between(int(ks[ks > k][0]), recall)
        if low is None or k <= below:
            return high
        if high is None or k > above:
            return _extrapolate(low, k)
        between = low + (high - low) * math.log(k / below) / math.log(above / below)
        between[K] = k
        return between

    def _at(self, k: float, recall: float) -> np.ndarray | None:
        points = np.pad(self.points[self.points[:, K] == k], ((0, 0), (0, 1)))
        step = int(np.searchsorted(np.maximum.accumulate(points[:, LOWER_BOUND]), recall))
        if step == len(points):
            return None
        if step == 0:
            return points[0].copy()
        low, high = _nines(points[step - 1 : step + 1, LOWER_BOUND])
        # A steep rise may be one sudden step, so nothing short of its top is trusted.
        share = 1 if high - low > 2 else (_nines(recall) - low) / (high - low)
        return points[step - 1] + (points[step] - points[step - 1]) * share

    def extend(self, added: int, growth: float) -> Calibration:
        """For a distance router with so many more buckets, and `growth` times as many. Its
        thresholds are log-probabilities, which keep their meaning.
        """
        points = self.points.copy()
        points[:, GROUPS] = (points[:, GROUPS] * growth).clip(1, ALL_GROUPS)
        shifts = None if self.shifts is None else np.pad(self.shifts, ((0, 0), (0, added)))
        return Calibration(points, self.queries, self.tuned, shifts)

    def check(self, buckets: int) -> None:
        if self.shifts is not None:
            require_array(self.shifts, "threshold shifts", np.float32, len(REGION_KS), buckets)
        require_array(self.points, "calibrations", np.float64, None, len(COLUMNS))
        counts = self.points[:, [K, GROUPS, PROBES]]
        sound = np.isfinite(self.points).all() and (counts >= (1, 1, 0)).all()
        require(sound and (counts <= ALL_GROUPS).all(), "the calibration holds impossible settings")


def _extrapolate(point: np.ndarray, k: int) -> np.ndarray:
    """For a larger k than was measured. A router's costs rise unforeseeably beyond the nearest
    buckets, so a higher threshold alone may bring too few more rows.
    """
    factor = k / point[K]
    point[[K, GROUPS]] = k, ALL_GROUPS
    point[THRESHOLD] += 1.5 * math.log(factor)
    point[[PROBES, SCANNED, COST]] *= factor**1.2, factor**GROWTH, factor**GROWTH
    point[MIN_ENTRIES] = point[SCANNED]
    return point


def as_plan(point: np.ndarray) -> Plan:
    groups, probes = (math.ceil(point[column] - 1e-9) for column in (GROUPS, PROBES))
    threshold, margin, weight, radius = point[
        [THRESHOLD, MARGIN, ENTROPY_WEIGHT, OOD_RADIUS]
    ].tolist()
    return Plan(threshold, groups, margin, probes, weight, radius, round(point[K]))
