"""New buckets for rows of a new kind, at a cost that follows their number and not the index's.

Older rows keep their buckets and codes. The rows that have come since training get centres of
their own where the old ones serve them badly, are placed among old and new alike, and then count as
trained on.
"""

from copy import replace

import numpy as np

from hashindex.building import merge
from hashindex.building.coarse import CoarseQuantizer
from hashindex.building.router_tables import group_buckets, make_distance_model, make_router
from hashindex.building.sizing import count_buckets
from hashindex.building.soar import get_spill_model
from hashindex.calibration.ground_truth import MAX_HELD_OUT
from hashindex.core.memory import own_copy
from hashindex.core.part import Column
from hashindex.core.vectors import squares
from hashindex.state.changes import choose_storage
from hashindex.state.segment import Segment
from hashindex.state.snapshot import Snapshot
from hashindex.storage.schema import verify_parts

MIN_ROWS = 500
PASSES = 5  # of Lloyd's iteration
SURPLUS = 1.4  # buckets for more rows of the same kind, which are likely to follow


def is_worthwhile(snapshot: Snapshot) -> bool:
    """Whether the rows that have come since training crowd together: two of them share a bucket
    twice as often as if they had spread like the older rows. A trained router has no weights for
    new buckets, so it cannot be extended.
    """
    model, later = (
        snapshot.model,
        [s for s in snapshot.segments[snapshot.base_segments :] if s.buckets],
    )
    if not (model and model.router.by_distance) or sum(s.size for s in later) < MIN_ROWS:
        return False
    owners = np.concatenate([s.buckets.owners() for s in later if s.buckets])
    counts, sizes = np.bincount(owners, minlength=model.buckets), model.router.sizes
    return bool((counts * (counts - 1.0) / sizes).sum() * sizes.sum() > 2 * len(owners) ** 2)


def _add_empty_lists(segment: Segment, buckets: int) -> Segment:
    """With an empty list for each new bucket."""
    lists = segment.buckets
    if not lists or lists.blocks is None:
        return segment
    lists.verify()
    spans = own_copy(np.pad(lists.spans, ((0, buckets - len(lists.spans)), (0, 0))))
    return replace(segment, buckets=type(lists)(spans, lists.members, lists.blocks))


def _find_first_to_join(snapshot: Snapshot, new: Segment, room: int) -> int:
    """Searches pay for each segment. So what earlier extensions made is joined with the `new` one,
    and so are the rows before that, unless they are far more, are stored in another type or would
    not fit in `room`. Their removed rows must stay: those show when to train afresh.
    """
    first, oldest = (
        int(np.searchsorted(snapshot.firsts, snapshot.full_training_rows)),
        snapshot.segments[0],
    )
    near = oldest.size < merge.RATIO * (snapshot.size - snapshot.full_training_rows)
    alike = oldest.rows.fields()["kind"] == new.rows.fields()["kind"] and not oldest.live
    return 0 if first == 1 and near and alike and snapshot.size <= room else first


def add_buckets(snapshot: Snapshot, scanner: str, room: int, threads: int) -> Snapshot:
    """The result's router is still to be refitted, and its calibration to be checked."""
    model, rng, base = snapshot.model, snapshot.make_rng(), snapshot.base_segments
    assert model and snapshot.held_out
    verify_parts(model)
    projection, later = model.projection, replace(snapshot, segments=snapshot.segments[base:])
    segment = merge.join_rows(snapshot, later.segments, *choose_storage(snapshot))
    points, left_out = projection.project_rows(segment.rows)
    projection = projection.covering(points, at_most=projection.shortest)
    # Held-out rows must move no centre, and must be a fair sample of them all.
    old = snapshot.held_out.values[snapshot.are_live(snapshot.held_out.values)]
    share = min(len(old) / max(snapshot.size - later.size, 1), MAX_HELD_OUT / snapshot.size, 0.2)
    order, count = rng.permutation(later.size), round(share * later.size)
    old = old[: round(share * (snapshot.size - later.size))]

    in_all = count_buckets(snapshot.size / projection.metric.bucket_scale)
    wanted = SURPLUS * in_all * later.size / snapshot.size
    coarse = CoarseQuantizer(projection, model.codebook.subquantizers, rng, threads, model.codebook)
    router = make_router(get_spill_model(model))
    nearest = router.route(points, 1, model.by_count(1), True, threads)[0][:, 0]
    served = squares(points - model.centres_of(nearest))
    added = coarse.fit(points, order[count:], nearest, max(1, round(wanted)), PASSES, served=served)
    centres = np.concatenate([model.centres, added])
    groups = np.append(model.group_of, len(model.groups.spans) + group_buckets(added, rng))
    model = make_distance_model(projection, model.codebook, centres, groups, coarse.residuals)
    segment = replace(segment, buckets=merge.assign_points(model, points, left_out, threads))

    first = _find_first_to_join(snapshot, segment, room)
    segments = [*(_add_empty_lists(s, model.buckets) for s in snapshot.segments[:base]), segment]
    grown = replace(snapshot, model=model, segments=tuple(segments))
    held = np.concatenate([old, snapshot.trained_rows + order[:count]])
    if first < base:
        start, live = snapshot.firsts[first], grown.live_rows(first)
        held = np.where(held < start, held, start + np.searchsorted(live, held))
        segments[first:] = [
            merge.merge_segments(grown, segments[first:], *choose_storage(snapshot), threads)
        ]
    growth = len(centres) / (len(centres) - len(added))
    learned = sum(each.rows.count for each in segments)
    return replace(
        grown,
        segments=tuple(segments),
        trained_rows=learned,
        calibrations={scanner: snapshot.calibrations[scanner].extend(len(added), growth)},
        held_out=Column(rng.permutation(held)),
    )
