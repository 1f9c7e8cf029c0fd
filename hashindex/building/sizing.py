"""Choosing the bucket count, the reduced dimension and the code size from the data."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from hashindex.building.encode import allocate_subspaces
from hashindex.calibration.ground_truth import GroundTruth
from hashindex.search.costs import entry_bytes, rerank_bytes
from hashindex.state.projection import Projection

ROWS_PER_BUCKET = 44  # up to 100,000 rows
ROUTED_VARIANCE, ROUTED_WIDTH = 0.95, 256
MAX_SUBQUANTIZERS = 384
# For rows of bits. A narrower router, or wider subspaces, are quicker to apply but lead to more
# rows; benchmarks/bits.py shows the sum.
MIN_BITS_ROUTED, ROUTER_SUBSPACE = 128, 4
SIZING_QUERIES = 80
DEVIATIONS = 2.2  # of error, within which a row must be reranked


def count_buckets(rows: float) -> int:
    return max(1, round(rows / (ROWS_PER_BUCKET * (max(rows, 1e5) / 1e5) ** 0.25)))


@dataclass
class CodeSizing:
    """Weighs the bytes of longer codes against the reranking that shorter ones cause."""

    errors: np.ndarray
    """The deviation of an estimated distance, by subquantizers and by reduced dimension."""
    reranking: np.ndarray
    """The bytes that reranking would read, for each of those."""
    dim: int
    narrowest: int
    """The least reduced dimension that leaves the router enough to tell buckets apart by."""

    @classmethod
    def measure(
        cls,
        projection: Projection,
        take: Callable[[np.ndarray], np.ndarray],
        row_bytes: int,
        truth: GroundTruth,
    ) -> CodeSizing:
        """`take` gives the true neighbours' vectors, and reranking reads `row_bytes` of each."""
        truth = truth.head(SIZING_QUERIES, truth.k)
        metric = projection.metric
        scores = metric.as_scores(
            truth.distances.astype(np.float64), truth.queries, projection.scale
        )
        # Every near neighbour and a few far ones show how fewer dimensions would score them.
        ranks = np.unique(np.geomspace(1, truth.k, 100).astype(int)) - 1
        points = projection.project(take(truth.rows[:, ranks].ravel())).astype(np.float64)
        points = points.reshape(len(scores), len(ranks), -1)
        queries = projection.project_queries(truth.queries)[:, None]
        if not projection.metric.is_distance:
            residuals, query_residuals = points - points.mean(axis=1, keepdims=True), queries
            narrowed = np.cumsum(-points * queries, axis=2)
        else:
            residuals = query_residuals = points - queries
            narrowed = np.cumsum(residuals**2 - points**2 / 2, axis=2)
            narrowed += (points**2).sum(axis=2, keepdims=True) / 2

        # Dense and sparse neighbourhoods count alike: each is taken relative to its own size.
        (residual_size, residual_spread), (stray_size, stray_spread) = map(
            _measure_offsets, (residuals, query_residuals)
        )
        size = (residual_size * stray_size)[:, None]
        true, narrowed = scores[:, ranks] / size, narrowed / size[:, :, None]
        true, narrowed = (x - x.mean(axis=1, keepdims=True) for x in (true, narrowed))
        slopes = np.einsum("ij,ijk->k", true, narrowed) / ((true**2).sum() + 1e-30)
        left_out = ((narrowed - true[:, :, None] * slopes) ** 2).mean(axis=(0, 1))
        weights = residual_spread * stray_spread * metric.product_weight**2
        coding = allocate_subspaces(weights, min(MAX_SUBQUANTIZERS, projection.reduced_dim))[0][
            :, 1:
        ]
        errors = np.sqrt(coding + left_out) / np.maximum(slopes, 1e-3) ** 2
        gaps = (scores - scores[:, min(9, truth.k - 1), None]) / size
        reranking = _count_within(gaps, DEVIATIONS * errors) * rerank_bytes(row_bytes)
        variance = np.cumsum((points**2).mean(axis=(0, 1)))
        narrowest = min(
            int(np.searchsorted(variance, ROUTED_VARIANCE * variance[-1])), ROUTED_WIDTH - 1
        )
        return cls(errors, reranking, len(projection.mean), narrowest // 16 * 16 + 16)

    def choose_at_first(self, rows: float) -> tuple[int, int]:
        """The reduced dimension and the subquantizers, before the entries scanned are known."""
        return self.choose(6 * rows**0.5, range(self.narrowest, self.errors.shape[1] + 1, 16))

    def choose(self, scanned: float, widths: Sequence[int]) -> tuple[int, int]:
        """The reduced dimension and the subquantizers that read fewest bytes."""
        width, subquantizers = np.meshgrid(widths, range(8, len(self.errors), 8))
        errors, reranking = (
            self.errors[subquantizers, width - 1],
            self.reranking[subquantizers, width - 1],
        )
        cached = width * (0.4 * self.dim + 20)  # the projection and the router stay in cache
        costs = (
            scanned * entry_bytes(subquantizers) + reranking + cached + errors
        )  # the last rules out misfits
        best = np.unravel_index(costs.argmin(), costs.shape)
        return int(width[best]), int(subquantizers[best])


@dataclass
class RouterSizing:
    """For rows of bits, where the projection and the codes serve only the router. Much of the
    variance of bits is their rounding, which does not help it, so it takes only the leading half.
    """

    projection: Projection

    def choose_at_first(self, rows: float) -> tuple[int, int]:
        half = int(np.clip(len(self.projection.mean) // 32 * 16, MIN_BITS_ROUTED, ROUTED_WIDTH))
        return self.choose(0, [min(half, self.projection.reduced_dim)])

    def choose(self, scanned: float, widths: Sequence[int]) -> tuple[int, int]:
        return widths[0], 8 * math.ceil(widths[0] / ROUTER_SUBSPACE / 8)


def _count_within(gaps: np.ndarray, margins: np.ndarray) -> np.ndarray:
    """How many rows lie within each margin of a query's tenth neighbour, on average.

    Counts grow as a power of the gap, which carries them on past the neighbours that are known.
    """
    known = gaps.shape[1]
    near, far = gaps[:, known // 10] + 1e-12, gaps[:, -1] + 2e-12
    powers = (np.log(10) / np.log(np.maximum(far / np.abs(near), 1.01))).clip(1, 4)
    grid = np.geomspace(1e-4, 100, 200)[:, None]
    counts = np.minimum(known * (grid / far) ** powers, 10 * known).mean(axis=1)
    return np.interp(margins, grid[:, 0], counts)


def _measure_offsets(offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each query's typical length of offset, and each dimension's share of them all."""
    size = np.sqrt((offsets**2).sum(axis=2).mean(axis=1))
    size += 1e-3 * size.mean() + 1e-30
    return size, ((offsets / size[:, None, None]) ** 2).mean(axis=(0, 1))
