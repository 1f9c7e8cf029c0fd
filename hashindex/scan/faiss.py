"""The FAISS scanner: FAISS's 4-bit fast scan picks the candidates within the probed buckets."""

import contextlib
from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

import faiss
import numpy as np

from hashindex.model import Buckets, Model
from hashindex.rows import chunks
from hashindex.scan.native import NativeScanner, Tally
from hashindex.scan.records import Plan
from hashindex.segment import Segment

TRAINING_ROWS = 4096
NARROW = 96  # up to this width each dimension gets 4 bits; beyond it, each pair
FIRST_WIDTH = 64


@contextlib.contextmanager
def _on_this_thread() -> Iterator[None]:
    """Batches are spread over our own threads; OpenMP's would hang a forked child."""
    before = faiss.omp_get_max_threads()
    faiss.omp_set_num_threads(1)
    try:
        yield
    finally:
        faiss.omp_set_num_threads(before)


class FastScan:
    """A segment's buckets as a FAISS index over the rotated projection."""

    def __init__(self, model: Model, segment: Segment) -> None:
        assert segment.buckets
        width, rng = model.space.width, np.random.default_rng(0)
        self.rotation = np.linalg.qr(rng.standard_normal((width, width)))[0].astype(np.float32)
        points = model.space.project_rows(segment.rows)[0]
        for run in chunks(*points.shape):
            points[run] = points[run] @ self.rotation
        metric = faiss.METRIC_INNER_PRODUCT if model.space.metric == "ip" else faiss.METRIC_L2
        self._quantizer = faiss.IndexFlat(width, metric)
        self._quantizer.add(model.centres @ self.rotation)
        parts = width if width <= NARROW else width // 2
        plain: Any = faiss.IndexIVFPQ(self._quantizer, width, model.buckets, parts, 4, metric)
        plain.by_residual, plain.pq.cp.niter, plain.pq.cp.min_points_per_centroid = False, 8, 1
        plain.pq.train(points[rng.integers(len(points), size=TRAINING_ROWS)])
        plain.is_trained = True
        codes = plain.pq.compute_codes(points)
        buckets, rows = segment.buckets.entries()
        sound = (rows >= 0) & (rows < len(points))
        ends = np.searchsorted(buckets[sound], np.arange(1, model.buckets))
        for bucket, members in enumerate(np.split(rows[sound].astype(np.int64), ends)):
            if len(members):
                own = codes[members]
                plain.invlists.add_entries(
                    bucket, len(members), faiss.swig_ptr(members), faiss.swig_ptr(own)
                )
        plain.ntotal = int(sound.sum())
        self.index: Any = faiss.IndexIVFPQFastScan(plain, 32)
        self.index.orig_invlists = None  # they die with `plain`

    def search(self, points: np.ndarray, buckets: np.ndarray, count: int) -> np.ndarray:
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
        return rows


_derived: WeakKeyDictionary[Buckets, FastScan] = WeakKeyDictionary()


class FaissScanner(NativeScanner):
    """Here a plan's margin is how many times the depth is doubled to give the candidates."""

    needs_nothing_given = False

    def given(self, queries: np.ndarray, k: int, plan: Plan, tally: Tally | None) -> np.ndarray:
        assert self.model
        points = self.model.space.project_queries(queries)
        count = int((max(k, plan.depth) + 2) * 2 ** min(plan.margin + 1, 9))
        routes, found = list(self._routes(points, plan)), [np.full((len(queries), 0), -1)]
        for segment, first in zip(self.segments, self.firsts, strict=False):
            lists = segment.buckets
            if lists and lists.blocks is not None:
                rows = np.empty((len(queries), min(count, len(lists.members))), np.int64)
                with _on_this_thread():
                    if lists not in _derived:
                        _derived[lists] = FastScan(self.model, segment)
                    for chosen, buckets in routes:
                        rows[chosen] = _derived[lists].search(
                            points[chosen], buckets, rows.shape[1]
                        )
                found.append(np.where(rows < 0, -1, rows + first) if first else rows)
                if tally:
                    tally.runs += [(lists.spans[b[b >= 0], 1].sum(), 0) for _, b in routes]
        return np.concatenate(found, axis=1)

    def _routes(self, points: np.ndarray, plan: Plan) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Queries and their buckets, in groups of like length: FAISS pays for every empty place."""
        waiting, width = np.arange(len(points)), max(FIRST_WIDTH, plan.probes + 1)
        while len(waiting):
            buckets = self.route(points[waiting], width, plan, True)[0]
            whole = buckets[:, -1] < 0
            if whole.any():
                longest = max(1, int((buckets[whole] >= 0).any(axis=0).sum()))
                yield waiting[whole], np.ascontiguousarray(buckets[whole, :longest])
            waiting, width = waiting[~whole], 4 * width
