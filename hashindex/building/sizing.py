"""Choosing the bucket count, the width and the code size from the data."""

from dataclasses import dataclass

import numpy as np

from hashindex.building.calibrate import SCATTER
from hashindex.building.encode import best_runs
from hashindex.building.exam import Paper
from hashindex.rows import Rows, lengths
from hashindex.space import Space

ROWS_A_BUCKET = 56  # at 100,000 rows
MOST_PARTS = 256
DEVIATIONS = 2.5  # of error, within which a row must be reranked
FORCE = 0


def bucket_count(rows: int) -> int:
    return max(1, round(rows / (ROWS_A_BUCKET * (max(rows, 30_000) / 1e5) ** 0.15)))


@dataclass
class CodeSizing:
    """Weighs the bytes of longer codes against the reranking that shorter ones cause."""

    errors: np.ndarray
    """The deviation of an estimated distance, by count of parts and by width."""
    gaps: np.ndarray
    """How far each query's neighbours lie beyond its tenth, in the same units."""
    dim: int
    rerank_bytes: float

    @classmethod
    def measure(cls, space: Space, rows: Rows, paper: Paper) -> "CodeSizing":
        exact = paper.distances.astype(np.float64)
        if space.metric == "ip":
            scores = exact * space.unit / np.maximum(lengths(paper.queries), 1e-300)[:, None]
        else:
            scores = (exact**2 if space.metric == "l2" else 2 * exact) * space.unit**2
        # Every near neighbour and a few far ones show how a narrower space would score them.
        ranks = np.unique(np.geomspace(1, paper.k, 100).astype(int)) - 1
        points = space.project(rows.take(paper.rows[:, ranks].ravel())).astype(np.float64)
        points = points.reshape(len(scores), len(ranks), -1)
        queries = space.project_queries(paper.queries)[:, None]
        if space.metric == "ip":
            residuals, strays = points - points.mean(axis=1, keepdims=True), queries
            narrowed = np.cumsum(-points * queries, axis=2)
        else:
            residuals = strays = points - queries
            narrowed = np.cumsum(residuals**2 - points**2 / 2, axis=2)
            narrowed += (points**2).sum(axis=2, keepdims=True) / 2

        # Dense and sparse neighbourhoods count alike: each is taken relative to its own size.
        (residual_size, residual_spread), (stray_size, stray_spread) = map(
            _shape, (residuals, strays)
        )
        size = (residual_size * stray_size)[:, None]
        true, narrowed = scores[:, ranks] / size, narrowed / size[:, :, None]
        true, narrowed = (x - x.mean(axis=1, keepdims=True) for x in (true, narrowed))
        slopes = np.einsum("ij,ijk->k", true, narrowed) / ((true**2).sum() + 1e-30)
        left_out = ((narrowed - true[:, :, None] * slopes) ** 2).mean(axis=(0, 1))
        weights = residual_spread * stray_spread * (1 if space.metric == "ip" else 4)
        coding = best_runs(weights, min(MOST_PARTS, space.width))[0][:, 1:]
        errors = np.sqrt(coding + left_out) / np.maximum(slopes, 1e-3) ** 2
        gaps = (scores - scores[:, min(9, paper.k - 1), None]) / size
        row_bytes = rows.fields()["row_bytes" if rows.sketch is None else "sketch_bytes"]
        return cls(errors, np.sort(gaps.ravel()), rows.dim, SCATTER * (row_bytes + 128) / len(gaps))

    def best(self, scanned: float, widths: range) -> tuple[int, int]:
        """The width and the count of parts that read fewest bytes, for this many entries scanned."""
        if FORCE:
            return divmod(FORCE, 1000)
        width, parts = np.meshgrid(widths, range(8, len(self.errors), 8))
        errors = self.errors[parts, width - 1]
        reranking = np.searchsorted(self.gaps, DEVIATIONS * errors) * self.rerank_bytes
        reranking *= np.maximum(1, DEVIATIONS * errors / (self.gaps[-len(self.gaps) // 10] + 1e-30))
        cached = 0.2 * width * (self.dim + 200)  # the projection and the router stay in cache
        costs = scanned * parts / 2 + reranking + cached + errors
        best = np.unravel_index(costs.argmin(), costs.shape)
        return int(width[best]), int(parts[best])


def _shape(offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each query's typical length of offset, and each dimension's share of them all."""
    size = np.sqrt((offsets**2).sum(axis=2).mean(axis=1))
    size += 1e-3 * size.mean() + 1e-30
    return size, ((offsets / size[:, None, None]) ** 2).mean(axis=(0, 1))
