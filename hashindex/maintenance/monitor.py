"""Measuring whether a changing index still delivers its recall, and at what cost.

The monitor keeps a reservoir of held-out queries, and merges each new row into their true
neighbours. A check searches for them, and for some of the newest rows, by a calibrated plan.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hashindex.calibration import ground_truth, targets
from hashindex.calibration.ground_truth import GroundTruth
from hashindex.calibration.near_duplicates import exclude_near_duplicates
from hashindex.calibration.sweep import estimate_recall
from hashindex.calibration.targets import CHECK_QUERIES, CHECK_RECALL, RECENT_WEIGHT, Chosen
from hashindex.core.options import Options
from hashindex.search.scanners import make_scanner
from hashindex.state.snapshot import Snapshot

# These trade the rate of adds for how soon a fault is seen; see `benchmarks.updates`.
CHECK_AFTER = 0.02  # of the rows have changed, or of the reservoir's true neighbours
REDRAW_AFTER = 0.2  # of the rows are newer than the reservoir
NEWEST_QUERIES = 48


class Report(NamedTuple):
    holds: bool
    """Whether the reservoir gets its recall."""
    newest: int
    newest_hold: bool
    """Whether the last so many rows do, as queries."""
    cost: float

    @property
    def all_hold(self) -> bool:
        return self.holds and self.newest_hold


def is_due(snapshot: Snapshot, checked: int = 0) -> bool:
    """`checked` is what `changes` was at a check that the snapshot does not record."""
    return snapshot.changes - max(snapshot.changes_checked, checked) > CHECK_AFTER * snapshot.size


def _choose_newest(snapshot: Snapshot, count: int) -> np.ndarray:
    """Some of the last so many rows. One that has moved a centre would not be a fair query."""
    assert snapshot.held_out
    rows = np.arange(snapshot.firsts[-1] - count, snapshot.firsts[-1])
    fair = (rows >= snapshot.trained_rows) | np.isin(rows, snapshot.held_out.values)
    return snapshot.make_rng().permutation(rows[fair])[:NEWEST_QUERIES]


def _holds(recalls: np.ndarray, standard_errors: int) -> bool:
    mean, error = estimate_recall(recalls, np.ones(len(recalls)), 10)
    return mean + standard_errors * error >= CHECK_RECALL


class Monitor:
    def __init__(self, scanner: str, options: Options) -> None:
        self._scanner, self._options, self._turnover, self._checked = scanner, options, 0.0, 0
        self._truth: GroundTruth | None = None
        # The rows that the reservoir was drawn from, or 0 if it must be drawn again; and those
        # among which its neighbours have been looked for.
        self._drawn_from = self._covered = 0

    def _guess_truth(self, snapshot: Snapshot) -> GroundTruth:
        """A process that adds a few rows must not pay for exact search. So until the first check,
        the neighbours are those that the index finds, which are enough to see them change.
        """
        snapshot = replace(snapshot, segments=tuple(s for s in snapshot.segments if s.buckets))
        queries, own = targets.choose_queries(snapshot)
        plan = targets.make_checked_plan(snapshot, self._scanner)
        found = make_scanner(targets.ignore_removals(snapshot)).search(
            queries[:CHECK_QUERIES], 10, plan and plan._replace(miss_rate=0)
        )
        self._covered = int(snapshot.firsts[-1])
        return GroundTruth(queries, own, *found).head(CHECK_QUERIES)

    def follow(self, before: Snapshot, after: Snapshot) -> None:
        """A compaction. If it has dropped rows, the rest have new numbers."""
        self._merge_new_rows(before)
        if after.firsts[-1] < self._covered:
            self._drawn_from, self._covered = 0, int(after.firsts[-1])

    def _merge_new_rows(self, snapshot: Snapshot) -> GroundTruth:
        truth = self._truth = self._truth or self._guess_truth(snapshot)
        if self._covered >= snapshot.firsts[-1]:
            return truth
        start = snapshot.firsts.searchsorted(self._covered, "right") - 1
        newer = targets.ignore_removals(replace(snapshot, segments=snapshot.segments[start:]))
        rows, distances = make_scanner(newer).search(
            truth.queries, truth.k, None, threads=self._options.threads
        )
        rows += snapshot.firsts[start]
        distances[rows < self._covered] = np.inf
        rows, distances = np.hstack([truth.rows, rows]), np.hstack([truth.distances, distances])
        best = distances.argsort(axis=1, kind="stable")[:, : truth.k]
        truth.rows, truth.distances = (np.take_along_axis(x, best, 1) for x in (rows, distances))
        # Most rows are near few queries. But a long one under inner product, or one in the middle
        # of the rest, is a neighbour of queries all over the index.
        self._turnover += (best >= truth.k).sum() / max(best.size, 1)
        self._covered = int(snapshot.firsts[-1])
        return truth

    def is_due(self, snapshot: Snapshot) -> bool:
        return is_due(snapshot, self._checked) or self._turnover > CHECK_AFTER

    def find_truth(self, snapshot: Snapshot) -> GroundTruth:
        """The reservoir, with its true neighbours among all of the snapshot's rows."""
        if self._drawn_from < (1 - REDRAW_AFTER) * (rows := int(snapshot.firsts[-1])):
            self._truth = self._search_exactly(snapshot, targets.choose_queries(snapshot), 100)
            self._drawn_from = self._covered = rows
        return self._merge_new_rows(snapshot)

    def check(self, snapshot: Snapshot, newest: int) -> Report:
        """The last `newest` rows are also judged by themselves, unless the index is tuned."""
        truths, self._turnover, self._checked = [self.find_truth(snapshot)], 0.0, snapshot.changes
        own, hidden = _choose_newest(snapshot, newest), truths[0].own
        if len(own) and hidden is not None:
            asked = ground_truth.drop_repeats(snapshot.vectors(own), own)
            truths.append(self._search_exactly(snapshot, asked, 100 if hidden.ndim > 1 else 10))
        how = snapshot, self._scanner, self._options.threads
        recalls, costs = zip(*(targets.measure_search(t, *how) for t in truths), strict=True)
        # The newest stand for all the rows that have come since the reservoir was drawn.
        weights = self._drawn_from, RECENT_WEIGHT * (self._covered - self._drawn_from)
        cost = float(np.average([costs[0], costs[-1]], weights=weights))
        return Report(_holds(recalls[0], 1), newest, _holds(recalls[-1], 2), cost)

    def _search_exactly(self, snapshot: Snapshot, chosen: Chosen, k: int) -> GroundTruth:
        """For the ten nearest. It takes a k of 100 to tell which are near-duplicates."""
        truths = targets.find_truths(snapshot, self._options, {k: CHECK_QUERIES}, chosen)
        truths = exclude_near_duplicates(truths, snapshot.settings.metric)
        return truths.get(10, truths[k]).head(CHECK_QUERIES, 10)
