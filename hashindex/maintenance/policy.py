"""What an index does by itself after a change.

New rows start as small segments that are searched exhaustively, and compaction soon assigns them to
the buckets that exist. If the monitor then finds that recall has fallen, that is mended at once.
If only speed is at stake, the index is trained again from a snapshot, a slice in each change, and
the changes that came meanwhile are replayed on the result.
"""

import math
from collections.abc import Callable
from copy import replace
from functools import partial

import numpy as np

from hashindex.building import pipeline
from hashindex.building.distance_router import refit_router
from hashindex.calibration.ground_truth import FAST_QUERY_COUNTS
from hashindex.core.options import Options
from hashindex.core.sliced import Sliced
from hashindex.maintenance import extend, monitor, training
from hashindex.maintenance.compaction import compact, has_many_removed
from hashindex.maintenance.monitor import Monitor, Report
from hashindex.state.changes import Unsaved, Updated, replay_changes
from hashindex.state.snapshot import Snapshot

# These trade the rate of adds for the speed of a grown index; see `benchmarks.updates`.
MAX_GROWTH, MAX_EXTENSION = 2.5, 3.0  # since any buckets were trained, and since all were
MAX_SLOWDOWN = 1.85  # against a fresh build
CALIBRATE_AFTER = 0.7  # of the rows have changed; the monitor watches only one k and one recall
SLICE_SECONDS, SLICE_ROWS = 0.5, 1000  # a larger change works for longer, in proportion
MAX_REPLAYED = 4 * SLICE_ROWS  # for each slice of a change; more are replayed in slices too

type Restored = tuple[Snapshot, Monitor]


class Maintainer:
    """Follows one run of changes to an index. What it has not finished is simply done again."""

    def __init__(self, scanner: str, options: Options) -> None:
        self._scanner, self._options = scanner, options
        self._monitor = Monitor(scanner, options)
        self._work: Sliced[Restored] | None = None
        self._meanwhile = Unsaved()
        self._slices, self._seconds_left = 1.0, 0.0  # that the current change may take

    def note_ids(self, *changed: np.ndarray) -> None:
        if self._work:
            self._meanwhile.ids += filter(len, changed)

    def note_update(self, updated: Updated) -> None:
        if self._work:
            self._meanwhile.note_update(updated)

    def follow(self, before: Snapshot, after: Snapshot) -> Snapshot:
        """What to publish for a change."""
        # One add that brings half of the rows is as good as a build, and gets the full recipe.
        loaded = 0 < after.size <= 2 * (after.firsts[-1] - before.firsts[-1])
        # Once most of the trained rows have gone, too few are left to watch the index by.
        kept = sum(segment.size for segment in after.segments[: after.base_segments])
        emptied = 2 * kept < after.trained_rows
        if (loaded or emptied) if after.trained_rows else after.size >= pipeline.MIN_ROWS_TO_TRAIN:
            self._monitor, self._work = Monitor(self._scanner, self._options), None
            return training.retrain(after, self._scanner, self._options, fast=not loaded)
        if self._work and not self._work.is_alive:
            self._work = None
        # Work that was due before this change was left unfinished by another process, as it would
        # be by each of a series of short-lived ones. So it is done in one go.
        left = not self._work and (monitor.is_due(before) or _is_outgrown(before))
        self._slices = max((after.changes - before.changes) / SLICE_ROWS, 1)
        self._seconds_left = math.inf if left else SLICE_SECONDS * self._slices
        if self._work:
            after = self._advance(after)
        if not self._work and _is_outgrown(after):
            after = self._start(after, _retrain)
        after = self._compact(after)
        if after.trained_rows and self._monitor.is_due(after):
            with self._options.limits(after.size):
                return self._check(after)
        return after

    def _compact(self, before: Snapshot) -> Snapshot:
        if (after := _compact_later(before, self._options)) is before:
            return before
        dropped = after.firsts[-1] < before.firsts[-1]
        if before.trained_rows and (dropped or after.segments[-1].buckets):
            self._monitor.follow(before, after)
        return after

    def _check(self, snapshot: Snapshot) -> Snapshot:
        later = int(snapshot.firsts[-1]) - snapshot.trained_rows
        report = self._monitor.check(
            snapshot, min(snapshot.changes - snapshot.changes_checked, later)
        )
        if not report.all_hold:
            self._work = None
            snapshot, self._monitor = _restore(snapshot, self._scanner, self._options, report)
            return snapshot
        if self._work:
            return snapshot
        if _is_slow(snapshot, report) or _is_stale(snapshot):
            return self._start(snapshot, partial(_restore, report=report))
        return replace(snapshot, changes_checked=snapshot.changes)

    def _start(self, snapshot: Snapshot, work: Callable[..., Restored]) -> Snapshot:
        self._meanwhile, run = Unsaved(), partial(work, snapshot, self._scanner, self._options)
        # A small index takes no time, and one that memory does not hold leaves files meanwhile.
        room = training.count_room(snapshot, self._options)
        if not pipeline.MIN_ROWS_TO_TRAIN <= snapshot.size <= room:
            snapshot, self._monitor = run()
            return snapshot
        with self._options.limits(snapshot.size):
            self._work = Sliced(run)
        return self._advance(snapshot)

    def _advance(self, snapshot: Snapshot) -> Snapshot:
        assert self._work
        seconds, self._seconds_left = self._seconds_left, 0
        with self._options.limits(snapshot.size):
            if not (result := self._work.advance(seconds)):
                return snapshot
        trained, self._work = result[0], None
        if sum(map(len, self._meanwhile.ids)) > MAX_REPLAYED * self._slices:
            return self._start(snapshot, partial(_catch_up, trained, self._meanwhile))
        self._monitor = result[1]
        return replay_changes(trained, snapshot, self._meanwhile)


def _compact_later(snapshot: Snapshot, options: Options) -> Snapshot:
    """The segments that have come since training. Gives the same object if none was due."""
    base = snapshot.base_segments
    later = compact(snapshot, snapshot.segments[base:], options)
    if later == snapshot.segments[base:]:
        return snapshot
    return replace(snapshot, segments=snapshot.segments[:base] + later)


def _is_outgrown(snapshot: Snapshot) -> bool:
    once, base = snapshot.full_training_rows, snapshot.segments[: snapshot.base_segments]
    most = min(MAX_GROWTH * snapshot.trained_rows, MAX_EXTENSION * once)
    return bool(base) and (snapshot.size >= most or has_many_removed(*base, once=once))


def _is_stale(snapshot: Snapshot) -> bool:
    return snapshot.changes > CALIBRATE_AFTER * snapshot.size


def _is_slow(snapshot: Snapshot, report: Report) -> bool:
    """A fresh build's cost grows about as the square root of the rows."""
    growth = snapshot.size / max(snapshot.full_training_rows, 1)
    fresh = snapshot.full_training_cost * math.sqrt(growth)
    return bool(snapshot.model) and report.cost > MAX_SLOWDOWN * fresh


def _retrain(snapshot: Snapshot, scanner: str, options: Options) -> Restored:
    return training.retrain(snapshot, scanner, options, fast=True), Monitor(scanner, options)


def _catch_up(
    trained: Snapshot, meanwhile: Unsaved, snapshot: Snapshot, scanner: str, options: Options
) -> Restored:
    """Replay what has changed up to the `snapshot`, and put the new rows in buckets."""
    joined = _compact_later(replay_changes(trained, snapshot, meanwhile), options)
    watching = Monitor(scanner, options)
    watching.find_truth(joined)
    return joined, watching


def _restore(snapshot: Snapshot, scanner: str, options: Options, report: Report) -> Restored:
    """Try the cheaper remedies that may serve, in turn, until the result passes a check. The
    last resort is to train again, which ends by measuring the recall afresh.
    """
    mended, room = snapshot, training.count_room(snapshot, options)
    watching = Monitor(scanner, options)
    if extend.is_worthwhile(mended) and mended.size - mended.full_training_rows <= room:
        mended = extend.add_buckets(mended, scanner, room, options.threads)
        mended = replace(mended, model=refit_router(mended, watching.find_truth(mended)))
        report = watching.check(mended, report.newest)
    if (_is_stale(mended) or not report.all_hold) and not _is_slow(mended, report):
        mended = training.recalibrate(mended, scanner, options, FAST_QUERY_COUNTS)
        report = watching.check(mended, report.newest)
    # Training on more rows than memory holds costs too much to do for the newest few.
    if report.holds and (report.newest_hold or mended.size > room) and not _is_slow(mended, report):
        return replace(mended, changes_checked=mended.changes), watching
    return _retrain(snapshot, scanner, options)
