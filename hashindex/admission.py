"""From `allow` and `exclude` to the rows of a snapshot that a search may return."""

from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from hashindex.filters import Filter, one_list_a_query
from hashindex.ids import as_ids
from hashindex.scan.native import Admission
from hashindex.segment import Segment, count_set, is_set
from hashindex.snapshot import Snapshot
from hashindex.storage.memory import allocate

Masks = WeakKeyDictionary[Segment, np.ndarray]
_masks: WeakKeyDictionary[Filter, Masks] = WeakKeyDictionary()
_live_masks: Masks = WeakKeyDictionary()


def admit(
    snapshot: Snapshot, count: int, allow: Any, exclude: Any, masked: bool
) -> tuple[Admission, int]:
    """The rows that may be returned, and how many they are before each query's exceptions."""
    admission, admitted = Admission(), snapshot.size
    lists = exclude if exclude is not None and one_list_a_query(exclude) else None
    chosen = None if allow is None else Filter.of(allow)
    if exclude is not None and lists is None:
        chosen = ~Filter.of(exclude) if chosen is None else chosen & ~Filter.of(exclude)
    if chosen is not None:
        admission.bitmaps = [chosen.bitmap(snapshot, s) & s.live_bits for s in snapshot.segments]
        admitted = sum(map(count_set, admission.bitmaps))
    elif admitted < snapshot.firsts[-1]:
        admission.bitmaps = [segment.live_bits for segment in snapshot.segments]
    if admission.bitmaps and masked and snapshot.model:
        known = _live_masks if chosen is None else _masks.setdefault(chosen, WeakKeyDictionary())
        admission.masks = [_masks_of(segment, known) for segment in snapshot.segments]
        admission.share = admitted / snapshot.firsts[-1]
    if lists is not None:
        if len(lists) != count:
            raise ValueError(f"exclude has {len(lists)} lists for {count} queries")
        lists = [as_ids(ids) for ids in lists]
        rows = np.concatenate([np.arange(0), *(snapshot.find(ids) for ids in _joined(lists))])
        keep = rows >= 0
        for bits, first, end in zip(
            admission.bitmaps or (), snapshot.firsts, snapshot.firsts[1:], strict=False
        ):
            inside = (rows >= first) & (rows < end)
            keep[inside] = is_set(bits, rows[inside] - first)
        pairs = np.unique(
            (np.repeat(np.arange(count), [len(ids) for ids in lists]) << 32 | rows)[keep]
        )
        admission.excluded = pairs & 0xFFFFFFFF
        admission.starts = np.searchsorted(pairs >> 32, np.arange(count + 1))
    return admission, admitted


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
