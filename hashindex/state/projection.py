"""PCA: buckets and codes are made from rows that are centred, scaled and reduced in dimension."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from hashindex.core.memory import own_copy
from hashindex.core.metrics import EUCLIDEAN, Metric
from hashindex.core.part import Part, require, require_array
from hashindex.core.vectors import chunks, lengths, squares
from hashindex.kernels import tables
from hashindex.kernels.records import MAX_REDUCED_DIM
from hashindex.state.rows import Rows

SHORT_SHARE = 0.001  # of the rows: so few teach a router nothing about their length


def find_principal_directions(rows: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Orthonormal rows, the direction of most variance first."""
    basis = None
    if rows.shape[1] > 2 * MAX_REDUCED_DIM:  # find their span first: a covariance grows as dim**2
        basis = rng.standard_normal((rows.shape[1], count + 32), np.float32)
        for _ in range(3):
            basis = np.linalg.qr(rows.T @ (rows @ basis))[0]
        rows = rows @ basis
    directions = np.linalg.eigh((rows.T @ rows).astype(np.float64))[1][:, ::-1][:, :count]
    return (directions if basis is None else basis @ directions).T.astype(np.float32)


@dataclass(eq=False)
class Projection(Part):
    metric: Metric
    scale: float
    """Brings the centred rows to a mean length of 1."""
    mean: np.ndarray
    directions: np.ndarray
    """An int8 table, with a row for each reduced dimension."""
    shortest: float = 0.0
    """Under l2, a projected length that nearly every row exceeds; see `kernels.route.aim`."""

    @classmethod
    def fit(cls, sample: np.ndarray, metric: Metric, rng: np.random.Generator) -> Self:
        sample = metric.prepare(sample)
        median = np.median(sample[:1024], axis=0)
        centred = sample - median
        size = lengths(centred)
        # A few far rows must not set the centre, the scale or the directions.
        typical = np.quantile(size[size > 0], 0.9) if size.any() else 1.0
        centred *= np.minimum(1, 4 * typical / np.maximum(size, 1e-300)).astype("f4")[:, None]
        shift = centred.mean(axis=0, dtype=np.float64)
        centred -= shift.astype(np.float32)
        scale = 1 / max(lengths(centred).mean(), 1e-6 * typical, 1e-30)
        centred *= np.float32(scale)
        count = min(MAX_REDUCED_DIM, -(-sample.shape[1] // 16) * 16)
        directions = find_principal_directions(centred, count, rng)
        directions = np.pad(directions, ((0, count - len(directions)), (0, 0)))
        mean = own_copy(median + shift, np.float32)
        return cls(metric, float(scale), mean, tables.make_table(directions))

    @property
    def reduced_dim(self) -> int:
        return len(self.directions)

    @cached_property
    def _matrix(self) -> np.ndarray:
        return np.ascontiguousarray(tables.weights(self.directions, len(self.mean)).T)

    def truncate(self, reduced_dim: int) -> Projection:
        return Projection(
            self.metric, self.scale, self.mean, own_copy(self.directions[:reduced_dim])
        )

    @cached_property
    def origin(self) -> np.ndarray:
        """The zero vector, projected."""
        return own_copy(self.project_repeatably(np.zeros((1, len(self.mean)), np.float32))[0])

    def covering(self, points: np.ndarray, at_most: float = np.inf) -> Projection:
        """With a `shortest` that holds for these projected rows."""
        if self.metric is not EUCLIDEAN:
            return self
        sizes = [lengths(points[run] - self.origin) for run in chunks(*points.shape)]
        shortest = float(np.quantile(np.concatenate(sizes), SHORT_SHARE, method="lower"))
        shortest = min(shortest, at_most)
        return Projection(self.metric, self.scale, self.mean, self.directions, shortest)

    def centre(self, vectors: np.ndarray) -> np.ndarray:
        centred = self.metric.prepare(vectors) - self.mean
        with np.errstate(over="ignore"):
            centred *= np.float32(self.scale)
        return centred.clip(-1e15, 1e15, out=centred)

    def project(self, vectors: np.ndarray) -> np.ndarray:
        return self.centre(vectors) @ self._matrix

    def project_repeatably(self, vectors: np.ndarray) -> np.ndarray:
        """The same in any batch: in float64, BLAS's rounding is far below float32's."""
        return (self.centre(vectors).astype(np.float64) @ self._matrix).astype(np.float32)

    def project_queries(self, queries: np.ndarray) -> np.ndarray:
        return self.metric.place_queries(queries, self.centre) @ self._matrix

    def reconstruct(self, points: np.ndarray) -> np.ndarray:
        """Projected points as vectors again, less the mean."""
        return points @ self._matrix.T / np.float32(self.scale)

    def project_rows(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """Each row's projection, and what that leaves out of its squared distance to a query."""
        points = np.empty((rows.count, self.reduced_dim), np.float32)
        left_out = np.zeros(rows.count, np.float32)
        for run in chunks(rows.count, rows.dim):
            vectors = rows.take(run)
            centred = self.centre(vectors)
            points[run] = centred @ self._matrix
            if self.metric.norm_weight and self.reduced_dim < rows.dim:
                # Near rows share some of what is left out, so it counts for less than in full.
                left_out[run] = 0.5 * (squares(centred) - squares(points[run]))
            if self.metric.normalizes:  # a zero row is as far as a perpendicular one
                left_out[run] += ~vectors.any(axis=1) * np.float32(min(self.scale**2, 1e30))
        return points, left_out

    def check(self, dim: int, metric: Metric) -> None:
        require(self.metric is metric and type(self.scale) is float, "the projection is another's")
        require_array(self.mean, "means", np.float32, dim)
        require_array(self.directions, "directions", np.int8, None, tables.row_bytes(dim))
        require(self.reduced_dim in range(16, MAX_REDUCED_DIM + 1, 16), "wrong reduced dimension")
        sound = (np.abs(tables.steps(self.directions)) <= 1).all() and np.isfinite(self.mean).all()
        require(type(self.shortest) is float and self.shortest >= 0, "a length is negative")
        require(sound, "the projection holds impossible values")
