"""A run of rows, in the order that they were added, and all that is known about them."""

from dataclasses import dataclass
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np

from hashindex.core.bitmaps import count_set, pack
from hashindex.core.part import Column
from hashindex.kernels.bits import transpose_blocks
from hashindex.kernels.language import make_record
from hashindex.kernels.records import SegmentView
from hashindex.metadata.blocks import Metadata
from hashindex.state.ids import Ids
from hashindex.state.lists import Buckets
from hashindex.state.rows import Rows

_copies: WeakKeyDictionary[Buckets, np.ndarray] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class Segment:
    """Without `buckets` it is searched exhaustively. `live` has a bit a row, if any is removed."""

    rows: Rows
    ids: Ids
    labels: Column | None = None
    codes: Column | None = None
    buckets: Buckets | None = None
    live: Column | None = None
    metadata: Metadata | None = None

    @cached_property
    def size(self) -> int:
        return self.rows.count if self.live is None else count_set(self.live.values)

    @cached_property
    def live_bits(self) -> np.ndarray:
        return pack(np.ones(self.rows.count, bool)) if self.live is None else self.live.values

    def verify(self, again: bool = False) -> None:
        """Check all but the buckets, which can be learned again without reading them."""
        tables = self.metadata.tables if self.metadata else ()
        for part in (self.rows, self.ids, self.labels, self.codes, self.live, *tables):
            if part:
                part.verify(again)

    @cached_property
    def metadata_or_blank(self) -> Metadata:
        return self.metadata or Metadata.make_blank(self.rows.count)

    @property
    def has_old_data(self) -> bool:
        """Whether it still stores removed rows, or values that updates have replaced."""
        return bool(self.live or (self.metadata and any(b.patch for b in self.metadata.blocks)))

    def labels_or_none(self) -> np.ndarray:
        return np.full(self.rows.count, -1) if self.labels is None else self.labels.values

    def live_rows(self) -> np.ndarray:
        if self.live is None:
            return np.arange(self.rows.count)
        bits = np.unpackbits(self.live.values, count=self.rows.count, bitorder="little")
        return np.flatnonzero(bits.view(bool))

    def _copy_bits(self, lists: Buckets) -> np.ndarray | None:
        """Rows of bits are scanned much faster in the order of their buckets. Such copies would
        treble the files, so they are made in memory, and only for rows that are there already.
        """
        rows = self.rows
        if rows.vectors is None or not rows.is_packed or lists.blocks is None or rows.list_files():
            return None
        if (copies := _copies.get(lists)) is None:  # of threads that race, all get the first's
            copies = _copies.setdefault(lists, transpose_blocks(rows.vectors, lists.members))
        return copies

    @cached_property
    def record(self) -> np.ndarray:
        fields = self.rows.fields() | {"ids": self.ids.values, "first_id": self.ids.first}
        if lists := self.buckets:
            fields |= {"spans": lists.spans, "members": lists.members, "blocks": lists.blocks}
            fields |= {"keys": lists.keys, "key_count": len(lists.spans)}
            fields["copies"] = self._copy_bits(lists)
            fields["replicas"] = lists.count / max(self.rows.count, 1)
        return make_record(SegmentView, allowed=self.live and self.live.values, **fields)
