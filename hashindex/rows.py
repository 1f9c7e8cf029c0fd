"""The vectors of a segment, in the narrowest type that is allowed, with their int8 sketches."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from hashindex.scan import records, tables
from hashindex.storage.memory import allocate, own_copy
from hashindex.storage.part import Part, require, require_array

STORAGES = ("float32", "float16", "int8")
KINDS = {
    np.dtype(np.float32): records.FLOAT32,
    np.dtype(np.float16): records.FLOAT16,
    np.dtype(np.uint8): records.UINT8,
    np.dtype(np.int8): records.INT8,
}
FEWEST_TO_SKETCH = 64
FEWEST_FOR_INT8 = 256  # fewer rows give no trustworthy centre to round about


def chunks(count: int, width: int) -> Iterator[slice]:
    """Runs of rows that are small enough to stay in cache while NumPy works on them."""
    step = max(1, (1 << 19) // max(width, 1))
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def lengths(vectors: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("ij,ij->i", vectors, vectors, dtype=np.float64))


def unit(vectors: np.ndarray) -> np.ndarray:
    size = lengths(vectors)
    return vectors * np.divide(1, size, where=size > 1e-36, out=0 * size).astype("f4")[:, None]


def narrowest(vectors: np.ndarray) -> Any:
    """The smallest type that holds every value exactly."""
    with np.errstate(all="ignore"):
        for dtype in (np.uint8, np.int8, np.float16):
            runs = (slice(0, 1), *chunks(*vectors.shape))
            if all((vectors[run].astype(dtype) == vectors[run]).all() for run in runs):
                return dtype
    return np.float32


@dataclass(eq=False)
class Rows(Part):
    """Under int8 storage the sketch is all there is, with `lengths` under cosine."""

    count: int
    dim: int
    vectors: np.ndarray | None = None
    sketch: np.ndarray | None = None
    centre: np.ndarray | None = None
    lengths: np.ndarray | None = None

    @classmethod
    def of(
        cls,
        vectors: np.ndarray,
        metric: str,
        storage: str = "float32",
        centre: np.ndarray | None = None,
    ) -> Self:
        """A copy of float32 vectors. Sharing a `centre` lets int8 rows be merged without loss."""
        rows = cls(*vectors.shape)
        few = rows.count < FEWEST_TO_SKETCH
        dtype = np.float32 if few else narrowest(vectors)
        if storage == "float16" and dtype == np.float32:
            dtype = np.float16
        lossy = storage == "int8" and np.dtype(dtype).itemsize > 1
        if not (lossy := lossy and rows.count >= FEWEST_FOR_INT8):
            rows.vectors = vectors = own_copy(vectors, dtype)
        if lossy or (not few and vectors.itemsize > 1):
            rows._sketch(vectors, metric, centre)
        if lossy and metric == "cosine":
            rows.lengths = own_copy(lengths(vectors), np.float32)
        return rows

    def _sketch(self, vectors: np.ndarray, metric: str, centre: np.ndarray | None) -> None:
        def seen(some: np.ndarray) -> np.ndarray:
            some = some.astype(np.float32, copy=False)
            return unit(some) if metric == "cosine" else some

        if centre is None:  # a median, so that a few huge rows cannot blur the others
            centre = np.median(seen(vectors[:: self.count // 256 + 1]), axis=0)
        self.centre = own_copy(centre)
        self.sketch = allocate((self.count, tables.row_bytes(self.dim)), np.int8)
        for run in chunks(self.count, self.dim):
            table = self.sketch[run]
            tables.fill_table(table, seen(vectors[run]) - centre)
            values = table[:, : self.dim]
            table.view(np.int32)[:, -1] = np.einsum("ij,ij->i", values, values, dtype=np.int32)

    def take(self, rows: slice | np.ndarray) -> np.ndarray:
        """These rows, as float32."""
        if self.vectors is not None:
            return self.vectors[rows].astype(np.float32, copy=False)
        assert self.sketch is not None
        vectors = tables.weights(self.sketch[rows], self.dim) + self.centre
        return vectors if self.lengths is None else vectors * self.lengths[rows][:, None]

    def fields(self) -> dict[str, Any]:
        """Its share of a segment record."""
        stored = self.sketch if self.vectors is None else self.vectors
        assert stored is not None
        return {
            "rows": self.count,
            "kind": records.SKETCH if self.vectors is None else KINDS[stored.dtype],
            "vectors": stored,
            "row_bytes": stored.shape[1] * stored.itemsize,
            "sketch": self.sketch,
            "sketch_bytes": tables.row_bytes(self.dim),
            "centre": self.centre,
            "lengths": self.lengths,
        }

    def check(self, dim: int, metric: str) -> None:
        require(type(self.count) is int and self.count > 0 and self.dim == dim, "wrong row count")
        if self.vectors is not None:
            require(self.vectors.dtype in KINDS, "the vectors have an unknown type")
            require_array(self.vectors, "vectors", self.vectors.dtype, self.count, dim)
        elif metric == "cosine":
            require_array(self.lengths, "lengths", np.float32, self.count)
        if self.vectors is None or self.sketch is not None:
            require_array(self.sketch, "sketches", np.int8, self.count, tables.row_bytes(dim))
            require_array(self.centre, "means", np.float32, dim)
