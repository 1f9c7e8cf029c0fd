"""The FAISS scanner: FAISS's 4-bit fast scan picks the candidates within the probed buckets."""

import contextlib
from collections.abc import Iterator
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import faiss
import numpy as np

from hashindex.core.vectors import chunks
from hashindex.kernels.records import BIG, UNSURE, Plan
from hashindex.search.planning import as_schedule
from hashindex.search.scanners.native import NativeScanner, SearchStats
from hashindex.search.selection import Selection
from hashindex.state.lists import Buckets
from hashindex.state.model import Model
from hashindex.state.segment import Segment

TRAINING_ROWS = 4096
NARROW = 96  # up to this width each dimension gets 4 bits; beyond it, each pair
FIRST_WIDTH = 64
RETRY_MISSES = 0.25  # of those allowed, since our kernels then have no calibrated margin


@contextlib.contextmanager
def _on_this_thread() -> Iterator[None]:
    """Batches are spread over our own threads; OpenMP's would hang a forked child."""
    before = faiss.omp_get_max_threads()
    faiss.omp_set_num_threads(1)
    try:
        yield
    finally:
        faiss.omp_set_num_threads(before)


class Lists:
    """A segment's buckets as a FAISS index over the rotated projection."""

    def __init__(self, model: Model, segment: Segment) -> None:
        assert segment.buckets
        width, rng = model.projection.reduced_dim, np.random.default_rng(0)
        self.rotation = np.linalg.qr(rng.standard_normal((width, width)))[0].astype(np.float32)
        metric = (
            faiss.METRIC_L2 if model.projection.metric.is_distance else faiss.METRIC_INNER_PRODUCT
        )
        self._quantizer = faiss.IndexFlat(width, metric)
        self._quantizer.add(model.centres @ self.rotation)

        def points(rows: slice | np.ndarray) -> np.ndarray:
            return model.projection.project(segment.rows.take(rows)) @ self.rotation

        count = segment.rows.count
        plain, coder = self._empty(model.buckets, metric)
        coder.train(points(rng.integers(count, size=TRAINING_ROWS)))
        plain.is_trained = True
        runs = chunks(count, segment.rows.dim)
        codes = np.concatenate([coder.compute_codes(points(run)) for run in runs])
        for bucket, (start, size) in enumerate(segment.buckets.spans.tolist()):
            rows = segment.buckets.members[16 * start :][:size].astype(np.int64)
            if len(rows := rows[(rows >= 0) & (rows < count)]):
                own = codes[rows]
                plain.invlists.add_entries(bucket, len(rows), *map(faiss.swig_ptr, (rows, own)))
                plain.ntotal += len(rows)
        self.index = self._converted(plain)

    def _empty(self, buckets: int, metric: int) -> tuple[Any, Any]:
        """An index that lists can be added to, and what makes its codes."""
        width = self._quantizer.d
        parts = width if width <= NARROW else width // 2
        plain: Any = faiss.IndexIVFPQ(self._quantizer, width, buckets, parts, 4, metric)
        plain.by_residual, plain.pq.cp.niter, plain.pq.cp.min_points_per_centroid = False, 8, 1
        return plain, plain.pq

    def _converted(self, plain: Any) -> Any:
        index: Any = faiss.IndexIVFPQFastScan(plain, 32)
        index.orig_invlists = None  # they die with `plain`
        return index

    def search(self, points: np.ndarray, buckets: np.ndarray, count: int) -> tuple[np.ndarray, ...]:
        """Rows, and their estimated scores in rising order."""
        points = points @ self.rotation
        rows = np.empty((len(points), count), np.int64)
        distances, coarse = np.empty(rows.shape, np.float32), np.zeros(buckets.shape, np.float32)
        settings = faiss.SearchParametersIVF()
        settings.nprobe = buckets.shape[1]
        self.index.search_preassigned_c(
            len(points),
            faiss.swig_ptr(points),
            count,
            *map(faiss.swig_ptr, (buckets, coarse, distances, rows)),
            False,
            settings,
        )
        return rows, distances if self._quantizer.metric_type == faiss.METRIC_L2 else -distances


_derived: WeakKeyDictionary[Buckets, Lists] = WeakKeyDictionary()


class FaissScanner(NativeScanner):
    """Here a plan's margin says how many times the depth is doubled to give the candidates."""

    preassigns = True

    @cached_property
    def _native(self) -> NativeScanner:
        return NativeScanner(self.dim, self.metric, self.segments, self.model)

    def search(
        self,
        queries: np.ndarray,
        k: int,
        plans: Any,
        selection: Selection | None = None,
        **how: Any,
    ) -> tuple[np.ndarray, np.ndarray]:
        """FAISS cannot go on from where it stopped. So a query that fails its self-check is
        searched again by our own kernels, which rerank as much as that check calls for.
        """
        rows, distances = super().search(queries, k, plans, selection, **how)
        if len(unsure := np.flatnonzero(np.isnan(distances[:, 0]) & (rows[:, 0] == UNSURE))):
            native = self._native
            plans = as_schedule(plans, k).copy()
            plans["miss_rate"] *= RETRY_MISSES
            own = selection and selection.of_queries(unsure)
            rows[unsure], distances[unsure] = native.search(queries[unsure], k, plans, own, **how)
        return rows, distances

    def lists(self, segment: Segment, probes: int, count: int) -> Lists:
        """What is to find `count` candidates among so many of the segment's buckets."""
        assert self.model and segment.buckets
        if segment.buckets not in _derived:
            _derived[segment.buckets] = Lists(self.model, segment)
        return _derived[segment.buckets]

    def preassign(
        self, queries: np.ndarray, plan: Plan, selection: Selection, stats: SearchStats | None
    ) -> dict[str, Any]:
        assert self.model
        points = self.model.projection.project_queries(queries)
        count = int((plan.depth + 2) * 2 ** min(plan.margin + 1, 9))
        traits = np.empty((len(queries), 2), np.float32)
        routes = list(self._routes(points, plan, selection, traits))
        found, scores, left_out = [np.full((len(queries), 0), -1)], [], np.full(len(queries), BIG)
        for segment, first in zip(self.segments, self.firsts, strict=False):
            lists = segment.buckets
            if lists and lists.blocks is not None:
                rows = np.empty((len(queries), min(count, len(lists.members))), np.int64)
                own = np.empty(rows.shape, np.float32)
                with _on_this_thread():
                    for chosen, buckets in routes:
                        searched = self.lists(segment, buckets.shape[1], rows.shape[1])
                        rows[chosen], own[chosen] = searched.search(
                            points[chosen], buckets, rows.shape[1]
                        )
                found.append(np.where(rows < 0, -1, rows + first) if first else rows)
                scores.append(own)
                left_out = np.where(rows[:, -1] < 0, left_out, np.minimum(left_out, own[:, -1]))
                if stats:
                    stats.runs += [(lists.spans[b[b >= 0], 1].sum(), 0) for _, b in routes]
        return {
            "preassigned": np.hstack(found),
            "preassigned_scores": np.hstack([*scores, left_out[:, None]], dtype=np.float32),
            "route_traits": traits,
        }

    def _routes(
        self, points: np.ndarray, plan: Plan, selection: Selection, traits: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Queries and their buckets, in groups of like length: FAISS pays for every empty place."""
        waiting, width = np.arange(len(points)), max(FIRST_WIDTH, plan.probes + 1)
        while len(waiting):
            own = traits if len(waiting) == len(points) else None
            buckets = self.route(points[waiting], width, plan, True, 1, selection, own)[0]
            whole = buckets[:, -1] < 0
            if whole.any():
                longest = max(1, int((buckets[whole] >= 0).any(axis=0).sum()))
                yield waiting[whole], np.ascontiguousarray(buckets[whole, :longest])
            waiting, width = waiting[~whole], 4 * width
