"""The stages of a build, in order. Each function takes a snapshot and gives a better one."""

import dataclasses

import numpy as np

from hashindex.building.encode import list_rows
from hashindex.building.exam import QUERIES, Paper, set_exam
from hashindex.building.learn import Learner
from hashindex.building.options import Options, has_torch
from hashindex.building.promise import calibrated, exam_of, examined, search_cost
from hashindex.building.sizing import bucket_count
from hashindex.hashers import Hasher
from hashindex.hashing import FittedHasher, Hashing, hasher_input, region_keys
from hashindex.model import Buckets
from hashindex.rows import Rows
from hashindex.scan.native import NativeScanner
from hashindex.segment import Column, Segment
from hashindex.snapshot import Snapshot
from hashindex.space import Space

FEWEST_TO_LEARN = 5000  # below this, exact search is about as fast
FEWEST_QUERIES = 20
SPACE_SAMPLE = 1 << 23  # values
HASHER_SAMPLE = 65_536
HASHER_WIDTH = 256


def fit_space(snapshot: Snapshot) -> Space:
    rng, count = snapshot.generator(), max(2048, SPACE_SAMPLE // snapshot.settings.dim)
    sample = snapshot.vectors(rng.permutation(snapshot.live_rows())[:count])
    return Space.fit(sample, snapshot.settings.metric, rng)


def fit_hasher(
    snapshot: Snapshot, space: Space, hasher: Hasher | None, options: Options
) -> Snapshot:
    """Fit this hasher, or the one that the settings describe. Any stored codes are dropped."""
    options.step("hashing")
    settings, rng = snapshot.settings, snapshot.generator()
    hasher = hasher or Hasher.by_name[settings.hasher](**settings.hasher_settings or {})
    rows, labels = rng.permutation(snapshot.live_rows()), None
    if any(segment.labels for segment in snapshot.segments):
        labels = np.concatenate([segment.labels_or_none() for segment in snapshot.segments])
        # Labelled rows may be rare, so they get up to half of the sample.
        known = labels[rows] >= 0
        rows = rows[np.argsort(~known | (known.cumsum() > HASHER_SAMPLE // 2), kind="stable")]
    rows = np.sort(rows[:HASHER_SAMPLE])
    if hasher.bits is None and (labels is None or hasher.default_routing == "regions"):
        if settings.routing == "learned":  # settling cuts the regions finer
            hasher.bits = int(np.clip(np.log2(bucket_count(snapshot.size)) - 1, 2, 9))
        elif hasher.default_routing == "regions":
            hasher.bits = max(1, snapshot.size.bit_length() - 4)
        else:
            hasher.bits = int(np.clip(np.log2(bucket_count(snapshot.size)), 2, 11))
    space = space.narrowed(min(space.width, HASHER_WIDTH))
    sample = hasher_input(hasher, space, snapshot.vectors(rows))
    seed = settings.seed % 2**32
    with options.limits(snapshot.size, trains=hasher.name != "lsh" and has_torch()):
        hasher.fit(
            sample, None if labels is None else labels[rows], device=options.device, seed=seed
        )
    segments = tuple(dataclasses.replace(segment, codes=None) for segment in snapshot.segments)
    return snapshot.but(
        hashing=Hashing(space, FittedHasher(hasher, snapshot.size)), segments=segments
    )


def with_codes(segment: Segment, hashing: Hashing | None) -> Segment:
    if segment.codes or not hashing:
        return segment
    return dataclasses.replace(segment, codes=Column(hashing.codes(segment.rows)))


def list_by_region(segment: Segment) -> Buckets:
    assert segment.codes
    codes = segment.codes.values
    return list_rows(region_keys(codes).ravel(), np.arange(len(codes)).repeat(codes.shape[1]))


def learn(
    snapshot: Snapshot, scanner: str, options: Options, hasher: Hasher | None = None
) -> Snapshot:
    """Sort the one segment, of live rows only, into buckets. A `hasher` is fitted in any case."""
    settings, rng = snapshot.settings, snapshot.generator()
    large = snapshot.size >= FEWEST_TO_LEARN
    snapshot = snapshot.but(model=None, calibrations={}, held=None, learned=0, changed=0, checked=0)
    if not large and not hasher:
        return _stored(snapshot, None, options)
    options.step("projecting")
    space = fit_space(snapshot)
    outgrown = not snapshot.hashing or snapshot.hashing.fitted.rows < FEWEST_TO_LEARN
    possible = settings.hasher_settings is not None and (has_torch() or settings.hasher == "lsh")
    if hasher or (outgrown and possible):
        snapshot = fit_hasher(snapshot, space, hasher, options)
    segment = with_codes(snapshot.segments[0], snapshot.hashing)
    if settings.routing == "regions" and segment.codes:
        segment = dataclasses.replace(segment, buckets=list_by_region(segment))
    snapshot = snapshot.but(segments=(segment,))
    if not large:
        return _stored(snapshot, None, options)

    options.step("finding exact answers")
    held = rng.choice(snapshot.size, min(QUERIES, snapshot.size // 5), replace=False)
    snapshot = snapshot.but(held=Column(held), learned=snapshot.size)
    queries = snapshot.queries.values if snapshot.queries else np.empty((0, settings.dim), "f4")
    taught = queries[examined(len(queries)) :]
    exam = exam_of(snapshot, options)
    if not segment.buckets:
        regions = (
            segment.codes.values[:, 0] if segment.codes else np.zeros(snapshot.size, np.uint64)
        )
        model, buckets = Learner(segment, space, exam, held, regions, taught, options, rng).learn()
        snapshot = snapshot.but(
            model=model, segments=(dataclasses.replace(segment, buckets=buckets),)
        )
    stored = _stored(snapshot, exam, options)
    stored = calibrated(stored, scanner, options, exam if stored is snapshot else None)
    return stored.but(fresh_cost=search_cost(stored, scanner))


def _stored(snapshot: Snapshot, exam: dict[int, Paper] | None, options: Options) -> Snapshot:
    """Round float32 rows to the storage asked for, and measure what recall that leaves."""
    settings = snapshot.settings
    if settings.storage == "float32" or not snapshot.segments:
        return snapshot
    (given,) = snapshot.segments
    vectors = given.rows.vectors
    if vectors is None or vectors.itemsize <= np.dtype(settings.storage).itemsize:
        return snapshot
    rows = Rows.of(given.rows.take(slice(None)), settings.metric, settings.storage)
    rounded = dataclasses.replace(given, rows=rows)
    if not exam:
        own = snapshot.generator().permutation(rows.count)[:500]
        before = NativeScanner(settings.dim, settings.metric, [given])
        exam = set_exam(before, given.rows.take(own), own, options.threads)
    after, ceilings = NativeScanner(settings.dim, settings.metric, [rounded]), []
    for k in (1, 10, 100):
        ceilings.append(exam[k].overlap(after, options.threads) if k in exam else 1.0)
    return snapshot.but(segments=(rounded,), ceilings=tuple(ceilings))
