"""Keeping a changing index fast, small and honest about its recall.

New rows start as small segments that are searched whole. These merge as they grow, and are then
sorted into the buckets that exist. Calibration is repeated as rows come and go, and the buckets
are learned afresh once the rows have doubled, many have gone, or searches have become dear.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from hashindex.building import pipeline, promise
from hashindex.building.assemble import router_of
from hashindex.building.encode import encode_rows, list_rows
from hashindex.building.options import Options
from hashindex.changes import stored
from hashindex.ids import Ids
from hashindex.rows import chunks
from hashindex.segment import Column, Segment
from hashindex.snapshot import Snapshot

MOST_LOOSE_SEGMENTS = 8
MOST_LOOSE_ROWS = 128
MERGE_RATIO = 4
MOST_REMOVED = 0.25  # of a segment
CHECK_AFTER, CALIBRATE_AFTER = 0.1, 0.4  # of the rows have changed
MOST_SLOWING = 2.2
NEW_ROW_COPIES = 2


def merged(snapshot: Snapshot, segments: Sequence[Segment]) -> Segment:
    """Their live rows as one segment, in no buckets."""
    if len(segments) == 1 and not segments[0].live:
        return dataclasses.replace(segments[0], buckets=None)
    live = [(segment, segment.live_rows()) for segment in segments]
    vectors = np.empty((sum(len(rows) for _, rows in live), snapshot.settings.dim), np.float32)
    at = 0
    for segment, rows in live:
        for run in chunks(len(rows), snapshot.settings.dim):
            vectors[at + run.start : at + run.stop] = segment.rows.take(rows[run])
        at += len(rows)
    ids = np.concatenate([segment.ids.take(rows) for segment, rows in live])
    labels = codes = None
    if any(segment.labels for segment in segments):
        labels = Column(np.concatenate([segment.labels_or_none()[rows] for segment, rows in live]))
    if any(segment.codes for segment in segments):
        coded = [(pipeline.with_codes(s, snapshot.hashing).codes, rows) for s, rows in live]
        codes = Column(np.concatenate([column.values[rows] for column, rows in coded if column]))
    return Segment(stored(snapshot, vectors), Ids.of(ids), labels, codes)


def bucketed(snapshot: Snapshot, segment: Segment, options: Options) -> Segment:
    """The segment's rows in the buckets that the index already has."""
    segment, model = pipeline.with_codes(segment, snapshot.hashing), snapshot.model
    if not model:
        return dataclasses.replace(segment, buckets=pipeline.list_by_region(segment))
    router, count = router_of(model), segment.rows.count
    plan = model.by_count(NEW_ROW_COPIES)
    runs = (segment.rows.take(run) for run in chunks(count, segment.rows.dim))
    places = np.concatenate(
        [router.route(run, NEW_ROW_COPIES, plan, False, options.threads)[0] for run in runs]
    )
    places[:, 0] = places[:, 0].clip(0)
    if count >= 2 * model.buckets:
        buckets = encode_rows(
            model, *model.space.project_rows(segment.rows), places, options.threads
        )
    else:
        buckets = list_rows(places[places >= 0], np.nonzero(places >= 0)[0])
    return dataclasses.replace(segment, buckets=buckets)


def relearned(snapshot: Snapshot, scanner: str, options: Options) -> Snapshot:
    segments = (merged(snapshot, snapshot.segments),) if snapshot.size else ()
    with options.limits(snapshot.size):
        return pipeline.learn(snapshot.but(segments=segments), scanner, options)


def recalibrated(snapshot: Snapshot, scanner: str, options: Options) -> Snapshot:
    snapshot = snapshot.but(calibrations={}, changed=0, checked=0)
    return promise.calibrated(snapshot, scanner, options) if snapshot.learned else snapshot


def _thin(segment: Segment) -> bool:
    return segment.size < (1 - MOST_REMOVED) * segment.rows.count


def tidied(snapshot: Snapshot, scanner: str, options: Options) -> Snapshot:
    learned = snapshot.learned
    if learned:
        due = _thin(snapshot.segments[0]) or snapshot.size >= 2 * learned
    else:
        due = snapshot.size >= pipeline.FEWEST_TO_LEARN
    if due:
        return relearned(snapshot, scanner, options)
    fixed = 1 if learned else 0
    later = _compacted(snapshot, snapshot.segments[fixed:], options)
    if later != snapshot.segments[fixed:]:
        snapshot = snapshot.but(segments=snapshot.segments[:fixed] + later)
    if learned and snapshot.changed - snapshot.checked > CHECK_AFTER * snapshot.size:
        return _checked(snapshot, scanner, options)
    return snapshot


def _checked(snapshot: Snapshot, scanner: str, options: Options) -> Snapshot:
    """Sit a short exam, and calibrate or learn again if its result calls for that."""
    held_up, cost = promise.spot_check(snapshot, scanner, options)
    if not held_up or snapshot.changed > CALIBRATE_AFTER * snapshot.size:
        snapshot = recalibrated(snapshot, scanner, options)
        cost = promise.search_cost(snapshot, scanner)
    # A fresh build's cost grows about as the square root of the rows.
    fair = snapshot.fresh_cost * (snapshot.size / snapshot.learned) ** 0.5
    if snapshot.model and cost > MOST_SLOWING * fair:
        return relearned(snapshot, scanner, options)
    return snapshot.but(checked=snapshot.changed)


def _compacted(
    snapshot: Snapshot, segments: tuple[Segment, ...], options: Options
) -> tuple[Segment, ...]:
    """Merge the last few segments, if it is time, with any that are not much larger."""
    segments = tuple(segment for segment in segments if segment.size)
    start = len(segments)
    while start and not segments[start - 1].buckets:
        start -= 1
    loose = segments[start:]
    full = snapshot.learned and sum(segment.size for segment in loose) >= MOST_LOOSE_ROWS
    if not full:
        start = len(segments) - (MOST_LOOSE_SEGMENTS if len(loose) > MOST_LOOSE_SEGMENTS else 0)
    start = min([start, *(i for i, segment in enumerate(segments) if _thin(segment))])
    if start == len(segments):
        return segments
    size = sum(segment.size for segment in segments[start:])
    while start and segments[start - 1].size < MERGE_RATIO * size:
        start -= 1
        size += segments[start].size
    segment = merged(snapshot, segments[start:])
    if (snapshot.learned and size >= MOST_LOOSE_ROWS) or any(s.buckets for s in segments[start:]):
        segment = bucketed(snapshot, segment, options)
    return (*segments[:start], segment)
