"""Rewriting segments without removed rows and old values. Rows keep their buckets and codes."""

import contextlib
import tempfile
from copy import replace
from pathlib import Path

import numpy as np

from hashindex.building import merge
from hashindex.calibration.ground_truth import FAST_QUERY_COUNTS
from hashindex.core.memory import file_backed
from hashindex.core.options import Options
from hashindex.core.part import Column
from hashindex.maintenance import monitor, training
from hashindex.state.changes import take_metadata
from hashindex.state.segment import Segment
from hashindex.state.snapshot import Snapshot


def purge(before: Snapshot, scanner: str, options: Options) -> Snapshot:
    fits = before.size <= training.count_room(before, options)
    with contextlib.nullcontext() if fits else file_backed(Path(tempfile.gettempdir())):
        segments = tuple(_rewrite(before, s, options.threads) for s in before.segments if s.size)
    held, dropped = before.held_out, int(before.firsts[-1]) - before.size
    snapshot = replace(
        before,
        segments=segments,
        trained_rows=sum(segment.size for segment in before.segments[: before.base_segments]),
        held_out=held and Column(_renumber(before, held.values[before.are_live(held.values)])),
        changes=before.changes + dropped,
    )
    # Searches went deeper to make up for the removed rows, and now they will not.
    if snapshot.trained_rows and dropped > monitor.REDRAW_AFTER * snapshot.size:
        with options.limits(snapshot.size):
            return training.recalibrate(snapshot, scanner, options, FAST_QUERY_COUNTS)
    return snapshot


def _rewrite(snapshot: Snapshot, segment: Segment, threads: int) -> Segment:
    if not segment.has_old_data:
        return segment
    segment.verify(again=True)
    if not segment.live:
        return replace(segment, metadata=take_metadata(replace(snapshot, segments=(segment,))))
    # The same storage and centre, so that no row is rounded again.
    storing = "int8" if segment.rows.vectors is None else "float32", segment.rows.centre
    if not segment.buckets:
        return merge.join_rows(snapshot, [segment], *storing)
    segment.buckets.verify(again=True)
    return merge.merge_segments(snapshot, [segment], *storing, threads, growing=False)


def _renumber(snapshot: Snapshot, rows: np.ndarray) -> np.ndarray:
    """The number of each of these live rows among the live rows."""
    numbers = np.empty(len(rows), np.int64)
    firsts = np.cumsum([0, *(segment.size for segment in snapshot.segments)])
    for segment, inside, own in snapshot.by_segment(rows):
        first = firsts[snapshot.segments.index(segment)]
        numbers[inside] = first + np.searchsorted(segment.live_rows(), own)
    return numbers
