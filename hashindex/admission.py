"""From `allow` and `exclude` to the rows of a snapshot that a search may return."""

from itertools import accumulate
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from hashindex.filters import Filter, one_list_a_query
from hashindex.ids import as_ids
from hashindex.scan.native import Admission
from hashindex.segment import Segment, count_set, is_set
from hashindex.snapshot import Snapshot
from hashindex.storage.memory import allocate

SHORT_LIST = 1000  # ids: one query is quicker to check against these than to make a bitmap for
Masks = WeakKeyDictionary[Segment, np.ndarray]
_masks: WeakKeyDictionary[Filter, Masks] = WeakKeyDictionary()
_live_masks: Masks = WeakKeyDictionary()


def as_exclusions(exclude: Any, count: int) -> tuple[Filter | None, list[np.ndarray] | None]:
    """A filter of what all the queries refuse, or else the ids that each one does."""
    if exclude is None or isinstance(exclude, Filter):
        return exclude, None
    if one_list_a_query(exclude):
        if len(exclude) != count:
            raise ValueError(f"exclude has {len(exclude)} lists for {count} queries")
        return None, [as_ids(ids) for ids in exclude]
    ids = as_ids(exclude)
    return (None, [ids]) if count == 1 and len(ids) <= SHORT_LIST else (Filter(ids), None)


def admit(
    snapshot: Snapshot, allow: Any, refused: Filter | None, masked: bool
) -> tuple[Admission, int]:
    """The rows that any query may be given, and how many they are."""
    admission, admitted = Admission(), snapshot.size
    chosen = None if allow is None else Filter.of(allow)
    if refused is not None:
        chosen = ~refused if chosen is None else chosen & ~refused
    if chosen is not None:
        admission.bitmaps = [chosen.bitmap(snapshot, s) & s.live_bits for s in snapshot.segments]
        admitted = sum(map(count_set, admission.bitmaps))
    elif admitted < snapshot.firsts[-1]:
        admission.bitmaps = [segment.live_bits for segment in snapshot.segments]
    if admission.bitmaps and masked and snapshot.model:
        known = _live_masks if chosen is None else _masks.setdefault(chosen, WeakKeyDictionary())
        admission.masks = [_masks_of(segment, known) for segment in snapshot.segments]
        admission.share = admitted / snapshot.firsts[-1]
    return admission, admitted


def exceptions(snapshot: Snapshot, lists: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Each list's rows, sorted and end to end, and where each starts. An unknown id is -1."""
    starts = np.array([0, *accumulate(map(len, lists))])
    if len(lists) == 1:
        return np.sort(snapshot.find(lists[0])), starts
    rows = np.concatenate([np.arange(0), *(snapshot.find(ids) for ids in _joined(lists))])
    owners = np.arange(len(lists)).repeat(np.diff(starts)) << 32
    return np.sort(owners + rows) - owners, starts


def most_excepted(snapshot: Snapshot, admission: Admission) -> int:
    """The largest number of admitted rows that one query's exceptions take away."""
    rows, starts = admission.excluded, admission.starts
    assert rows is not None and starts is not None
    counted = rows >= 0
    counted[1:] &= (rows[1:] != rows[:-1]) | np.isin(np.arange(1, len(rows)), starts)
    bounds = snapshot.firsts, snapshot.firsts[1:]
    for bits, first, end in zip(admission.bitmaps or (), *bounds, strict=False):
        inside = (rows >= first) & (rows < end)
        counted[inside] &= is_set(bits, rows[inside] - first)
    return int(np.diff(np.append(0, counted.cumsum())[starts]).max(initial=0))


def _masks_of(segment: Segment, known: Masks) -> np.ndarray | None:
    """Room in which searches note what is admitted of each block of codes (see `scan.masks`)."""
    if not segment.buckets or segment.buckets.blocks is None:
        return None
    if (masks := known.get(segment)) is None:
        masks = known[segment] = allocate((len(segment.buckets.blocks),), np.int32, sparse=True)
    return masks


def lie_together(snapshot: Snapshot, bits: np.ndarray) -> bool:
    """Whether these rows are in far fewer buckets, of a sample, than chance would give."""
    first = snapshot.segments[0]
    if not first.buckets or not snapshot.model:
        return False
    buckets, rows = first.buckets.entries(slice(0, None, 1 + len(first.buckets.spans) // 64))
    held = is_set(bits, rows.clip(0, first.rows.count - 1))
    sizes = np.unique(buckets, return_counts=True)[1]
    by_chance = (1 - (1 - count_set(bits) / first.rows.count) ** sizes).sum()
    return bool(2 * len(np.unique(buckets[held])) < by_chance)


def _joined(lists: list[np.ndarray]) -> list[np.ndarray]:
    """One array if the lists agree in type, so that they are looked up together."""
    lists = [ids for ids in lists if len(ids)]
    return [np.concatenate(lists)] if len({ids.dtype for ids in lists}) == 1 else lists
