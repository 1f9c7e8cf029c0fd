"""From filters to the rows of a snapshot that a search may return, as FAISS's IDSelector does."""

from collections.abc import Sequence
from copy import replace
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from hashindex.core.bitmaps import count_set, is_set
from hashindex.core.memory import allocate
from hashindex.search.exclusions import Exclusions
from hashindex.search.filters import Filter
from hashindex.state.segment import Segment
from hashindex.state.snapshot import Snapshot

type Masks = WeakKeyDictionary[Segment, np.ndarray]
_masks: WeakKeyDictionary[Filter, Masks] = WeakKeyDictionary()
_live_masks: Masks = WeakKeyDictionary()


@dataclass
class Selection:
    """The allowed rows, as a bitmap for each segment, less a sorted list for each query."""

    bitmaps: Sequence[np.ndarray] | None = None
    masks: Sequence[np.ndarray | None] = ()
    """The bitmaps block by block, for the segments that have codes; see `kernels.masks`."""
    count: int = 0
    """Of the rows that the bitmaps allow."""
    excluded: np.ndarray | None = None
    starts: np.ndarray | None = None
    """Of each query's part of `excluded`."""
    leave_out: bool = False
    """Whether excluded rows count as absent. Otherwise a search goes deeper to get past them."""

    def of_queries(self, chosen: np.ndarray) -> Selection:
        if self.starts is None or self.excluded is None:
            return self
        excluded, starts = Exclusions(self.excluded, self.starts).of_queries(chosen)
        return replace(self, excluded=excluded, starts=starts)


def select(snapshot: Snapshot, allow: Filter | None, masked: bool) -> Selection:
    """The live rows that a filter allows."""
    segments, selection = snapshot.segments, Selection(count=snapshot.size)
    if allow is not None:
        allow.check_fields(snapshot)
        selection.bitmaps = [allow.bitmap(snapshot, s) & s.live_bits for s in segments]
        selection.count = sum(map(count_set, selection.bitmaps))
    elif snapshot.size < snapshot.firsts[-1]:
        selection.bitmaps = [segment.live_bits for segment in segments]
    if selection.bitmaps and masked and snapshot.model:
        known = _live_masks if allow is None else _masks.setdefault(allow, WeakKeyDictionary())
        selection.masks = [_allocate_masks(segment, known) for segment in segments]
    return selection


def list_allowed(snapshot: Snapshot, allow: Filter) -> np.ndarray:
    """The live rows that a filter allows, in rising order."""
    bitmaps = select(snapshot, allow, masked=False).bitmaps or ()
    masks = (np.unpackbits(bits, bitorder="little").view(bool) for bits in bitmaps)
    rows = (np.flatnonzero(mask) + at for mask, at in zip(masks, snapshot.firsts, strict=False))
    return np.concatenate([np.arange(0), *rows])


def _allocate_masks(segment: Segment, known: Masks) -> np.ndarray | None:
    if not segment.buckets or segment.buckets.blocks is None:
        return None
    if (masks := known.get(segment)) is None:
        masks = known[segment] = allocate((len(segment.buckets.blocks),), np.int32, sparse=True)
    return masks


def find_excluded(snapshot: Snapshot, lists: Exclusions) -> tuple[np.ndarray, np.ndarray]:
    """Each list's rows, sorted and end to end, and where each starts. An unknown id is -1."""
    rows, starts = snapshot.find(lists.ids), lists.starts
    if len(starts) == 2:
        return np.sort(rows), starts
    # With each query's number in the high bits, one sort orders every list.
    owners = (np.arange(len(starts) - 1) << 32).repeat(np.diff(starts))
    rows += owners
    if (rows[1:] < rows[:-1]).any():  # a sparse matrix is most often in order already
        rows.sort()
    rows -= owners
    return rows, starts


def count_eligible(snapshot: Snapshot, selection: Selection) -> np.ndarray:
    """For each query, the allowed rows that it does not exclude."""
    rows, starts = selection.excluded, selection.starts
    assert rows is not None and starts is not None
    counted = rows >= 0
    counted[1:] &= (rows[1:] != rows[:-1]) | np.isin(np.arange(1, len(rows)), starts)
    bounds = snapshot.firsts, snapshot.firsts[1:]
    for bits, first, end in zip(selection.bitmaps or (), *bounds, strict=False):
        inside = (rows >= first) & (rows < end)
        counted[inside] &= is_set(bits, rows[inside] - first)
    return selection.count - np.diff(np.append(0, counted.cumsum())[starts])


def is_clustered(snapshot: Snapshot, bits: np.ndarray) -> bool:
    """Whether these rows of the first segment are in far fewer buckets than chance would give."""
    first = snapshot.segments[0]
    if not first.buckets or not snapshot.model:
        return False
    buckets, rows = first.buckets.entries(slice(0, None, 1 + len(first.buckets.spans) // 64))
    allowed = is_set(bits, rows.clip(0, first.rows.count - 1))
    sizes = np.unique(buckets, return_counts=True)[1]
    by_chance = (1 - (1 - count_set(bits) / first.rows.count) ** sizes).sum()
    return bool(2 * len(np.unique(buckets[allowed])) < by_chance)
