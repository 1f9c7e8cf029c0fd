"""One state of an index. It never changes, so any number of threads may search it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import Any

import numpy as np

from hashindex.core import validation
from hashindex.core.bitmaps import is_set
from hashindex.core.errors import DamagedIndexError
from hashindex.core.metrics import Metric
from hashindex.core.part import Column, require, require_array
from hashindex.metadata.blocks import Metadata
from hashindex.state.fitted_hasher import Hashing
from hashindex.state.ids import DTYPES, lookup_keys, type_name
from hashindex.state.model import Model
from hashindex.state.operating_points import Calibration
from hashindex.state.rows import STORAGES
from hashindex.state.segment import Segment

ROUTINGS = ("learned", "regions")


@lru_cache(maxsize=64)
def _interpolate_ceiling(ceilings: tuple[float, ...], k: int) -> float:
    return float(np.interp(np.log10(k), range(3), ceilings))


@dataclass(frozen=True)
class Settings:
    """What the user chose."""

    dim: int
    metric: Metric
    recall: float = 0.95
    storage: str = "float32"
    routing: str = "learned"
    seed: int = 0
    hasher: str = "hnn"
    hasher_settings: dict[str, Any] | None = field(default_factory=dict)
    """None where settings alone cannot make the hasher again."""
    columns: tuple[str, ...] | None = None
    """The name of each dimension, if the index was built from a table with a column for each."""

    def __post_init__(self) -> None:
        validation.one_of("storage", self.storage, *STORAGES)
        validation.one_of("routing", self.routing, *ROUTINGS)
        object.__setattr__(self, "dim", validation.check_dim(self.dim))
        object.__setattr__(self, "recall", validation.as_recall(self.recall))
        object.__setattr__(self, "seed", validation.whole("seed", self.seed, 0, 2**63 - 1))
        if self.dim % self.metric.dims_per_value:
            raise ValueError(f"dim counts bits, and must be a multiple of 8; found {self.dim}")
        if self.metric.is_packed and self.storage != "float32":
            raise ValueError(f"bits are stored as they are, not as {self.storage}; omit storage")
        if self.columns is not None:
            names = tuple(self.columns)  # a list, once it has been through JSON
            # A column of bits may hold one, a byte or a word of them.
            count = len(names) if self.metric.is_packed else self.dim
            if set(map(type, names)) != {str} or not len(names) == len(set(names)) == count:
                raise ValueError(f"columns must be {self.dim} different names, one a dimension")
            object.__setattr__(self, "columns", names)

    @property
    def width(self) -> int:
        """The values in a row's array."""
        return self.dim // self.metric.dims_per_value

    def make_empty(self, rows: int) -> np.ndarray:
        """An array for so many vectors, not yet filled."""
        return np.empty((rows, self.width), self.metric.dtype)


@dataclass(frozen=True, eq=False)
class Snapshot:
    """Once it is trained, its first `base_segments` hold the rows that it was trained on."""

    settings: Settings
    segments: tuple[Segment, ...] = ()
    hashing: Hashing | None = None
    model: Model | None = None
    calibrations: Mapping[str, Calibration] = field(default_factory=dict)
    held_out: Column | None = None
    """Some of those rows, which training did not use, so that they can stand in for queries."""
    queries: Column | None = None
    """The user's sample of queries."""
    id_type: str | None = None
    next_id: int = 0
    trained_rows: int = 0
    """How many rows the buckets were trained on."""
    full_training_rows: int = 0
    """How many of those there were when all the buckets were last trained afresh."""
    full_training_cost: float = 0.0
    """What a search cost just after that."""
    changes: int = 0
    """How many rows have come or gone since the last calibration. A purge counts them again."""
    changes_checked: int = 0
    """What `changes` was when recall was last checked."""
    ceilings: tuple[float, ...] = (1.0, 1.0, 1.0)
    """The recall at 1, 10 and 100 of exact search over lossy storage."""
    fields: tuple[str, ...] = ()
    """Each field of metadata that any row has ever had, as conditions name it."""

    @cached_property
    def size(self) -> int:
        return sum(segment.size for segment in self.segments)

    @cached_property
    def firsts(self) -> np.ndarray:
        """Rows are numbered through all segments, removed ones included."""
        return np.array([0, *accumulate(segment.rows.count for segment in self.segments)])

    def make_rng(self) -> np.random.Generator:
        return np.random.default_rng([self.settings.seed, self.size])

    def ceiling(self, k: int) -> float:
        return _interpolate_ceiling(self.ceilings, k)

    def by_segment(self, rows: np.ndarray) -> Iterator[tuple[Segment, np.ndarray, np.ndarray]]:
        """Each segment that has some of these rows, which they are, and its numbers for them."""
        for segment, first in zip(self.segments, self.firsts, strict=False):
            inside = (rows >= first) & (rows < first + segment.rows.count)
            if inside.any():
                yield segment, inside, rows[inside] - first

    @property
    def base_segments(self) -> int:
        return int(self.firsts.searchsorted(self.trained_rows))

    def are_live(self, rows: np.ndarray) -> np.ndarray:
        live = np.zeros(len(rows), bool)
        for segment, inside, own in self.by_segment(rows):
            live[inside] = is_set(segment.live.values, own) if segment.live else True
        return live

    def live_rows(self, start: int = 0) -> np.ndarray:
        """Those of the segments from this one on."""
        pairs = zip(self.segments[start:], self.firsts[start:], strict=False)
        return np.concatenate([np.arange(0), *(s.live_rows() + first for s, first in pairs)])

    def live_labels(self) -> np.ndarray | None:
        if not any(segment.labels for segment in self.segments):
            return None
        return np.concatenate([s.labels_or_none()[s.live_rows()] for s in self.segments])

    def some_bucket(self) -> np.ndarray:
        """For each row, one of the model's buckets that holds it, or -1."""
        found = np.full(self.firsts[-1], -1, np.int32)
        for segment, first in zip(self.segments, self.firsts, strict=False):
            if self.model and (lists := segment.buckets):
                for buckets, rows in map(lists.entries, lists.runs()):
                    found[first + rows.clip(0, segment.rows.count - 1)] = buckets
        return found

    def vectors(self, rows: np.ndarray) -> np.ndarray:
        if len(self.segments) == 1:
            return self.segments[0].rows.take(rows)
        vectors = self.settings.make_empty(len(rows))
        for segment, inside, own in self.by_segment(rows):
            vectors[inside] = segment.rows.take(own)
        return vectors

    def ids(self, rows: np.ndarray) -> np.ndarray:
        """Row -1, which pads short results, has the id -1 or None."""
        ids = np.full(rows.shape, None if self.id_type == "str" else -1)
        for segment, inside, own in self.by_segment(rows):
            ids[inside] = segment.ids.take(own)
        return ids.view(DTYPES["uint64"]) if self.id_type == "uint64" else ids

    @cached_property
    def metadata(self) -> Metadata:
        """That of all the segments, end to end."""
        return Metadata(tuple(b for s in self.segments for b in s.metadata_or_blank.blocks))

    def read_metadata(self, rows: np.ndarray) -> list[dict[str, Any]]:
        return self.metadata.read(rows.tolist()) if self.fields else [{} for _ in rows]

    def look_up_metadata(self, ids: np.ndarray) -> list[dict[str, Any]]:
        """For ids that a search of this snapshot has returned."""
        if len(rows := self.find(ids)) and rows.min() < 0:
            raise DamagedIndexError("the stored ids cannot be found; run `hashindex verify`")
        return self.read_metadata(rows)

    def comparable(self, ids: np.ndarray) -> np.ndarray:
        """Which of these ids the index's own type could hold."""
        given, own = type_name(ids), self.id_type
        if own is None or given == own or not len(ids):
            return np.full(len(ids), own is not None)
        if "str" in (given, own):
            kind = "strings" if own == "str" else "integers"
            raise TypeError(f"this index's ids are {kind}; found {ids[:1].tolist()[0]!r}")
        return ids.view(np.int64) >= 0

    def find(self, ids: np.ndarray) -> np.ndarray:
        """The live row of each id, or -1."""
        if not (len(ids) and self.id_type):
            return np.full(len(ids), -1)
        # An id that the index's type cannot hold may have the same bits as one that it can.
        foreign = None if type_name(ids) == self.id_type else ~self.comparable(ids)
        keys, rows = lookup_keys(ids), None
        for segment, first in zip(self.segments, self.firsts, strict=False):
            own = segment.ids.find(ids, keys)
            if segment.live:
                own[~is_set(segment.live.values, own)] = -1
            rows = own if rows is None else np.where(own < 0, rows, own + first)
        if rows is None:
            return np.full(len(ids), -1)
        return rows if foreign is None else np.where(foreign, -1, rows)

    def check(self) -> None:
        """Refuse anything that could lead a kernel outside its arrays."""
        dim, metric = self.settings.dim, self.settings.metric
        require(self.id_type in (*DTYPES, None), "the id type is unknown")
        for count in (
            self.next_id,
            self.trained_rows,
            self.full_training_rows,
            self.changes,
            self.changes_checked,
        ):
            require(type(count) is int and count >= 0, "a count is not a whole number")
        require(len(self.ceilings) == 3 and min(self.ceilings) >= 0, "the ceilings are wrong")
        require(set(map(type, self.fields)) <= {str}, "the names of the fields are not text")
        if self.model:
            self.model.check(dim, metric)
        if self.hashing:
            self.hashing.projection.check(dim, metric)
        if self.queries:
            require_array(self.queries.values, "queries", metric.dtype, None, self.settings.width)
        if self.held_out:
            require_array(self.held_out.values, "held rows", np.int64, None)
        lists = self.model.buckets if self.model else 0
        for calibration in self.calibrations.values():
            calibration.check(lists)
        codebook = self.model.entry_codebook if self.model else None
        parts = codebook.subquantizers if codebook else 0
        for segment in self.segments:
            count = segment.rows.count
            segment.rows.check(dim, metric)
            segment.ids.check(count, self.id_type or "")
            if segment.live:
                require_array(segment.live.values, "live rows", np.uint8, (count + 15) // 16 * 2)
            if segment.labels:
                require_array(segment.labels.values, "labels", np.int64, count)
            if segment.codes:
                require_array(segment.codes.values, "region codes", np.uint64, count, None)
            if segment.metadata:
                segment.metadata.check(count)
            if segment.buckets:
                require(self.model or self.hashing, "there are buckets but nothing to route by")
                segment.buckets.check(lists, parts)
        validation.check_rows(int(self.firsts[-1]))
