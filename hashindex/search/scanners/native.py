"""The native scanner: hands segments, plans and queries to the kernels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import numpy as np

from hashindex.core.metrics import Metric
from hashindex.core.threads import spread
from hashindex.core.validation import bad_value, check_values
from hashindex.kernels.language import Kernel, address, join_records, make_record
from hashindex.kernels.records import Job, Plan, SegmentView
from hashindex.kernels.scratch import MAX_BATCH, Pool
from hashindex.kernels.search import route_batch, search_batch, search_exact
from hashindex.search.planning import as_plans, as_schedule
from hashindex.search.selection import Selection
from hashindex.state.fitted_hasher import Hashing, region_keys
from hashindex.state.model import Model
from hashindex.state.segment import Segment

QUERIES_PER_THREAD = 64  # fewer than this do not pay for starting one


@dataclass
class SearchStats:
    runs: list[tuple[int, int]] = field(default_factory=list)
    """Entries scanned and rows reranked. Threads append to it, which needs no lock."""

    @property
    def scanned(self) -> int:
        return sum(scanned for scanned, _ in self.runs)

    @property
    def reranked(self) -> int:
        return sum(reranked for _, reranked in self.runs)


class NativeScanner:
    def __init__(
        self,
        dim: int,
        metric: Metric,
        segments: Sequence[Segment],
        model: Model | None = None,
        hashing: Hashing | None = None,
    ) -> None:
        """Routes by the model if there is one, and otherwise by the hasher's regions."""
        self.dim, self.metric, self.segments = dim, metric, segments
        self.model, self.hashing = model, hashing
        self.firsts = np.array([0, *accumulate([segment.rows.count for segment in segments])])
        self._views = join_records(SegmentView, [segment.record for segment in segments])
        self._views["first"] = self.firsts[:-1]
        self._model = model and model.record
        lists = [s.buckets for s in segments if s.buckets]
        self._has_uncoded_lists = any(some.keys is not None for some in lists)
        coded = [len(some.members) for some in lists if some.blocks is not None]
        routed = max(model.buckets, len(model.groups.members)) if model else 0
        entries = max(int(self.firsts[-1]), routed, sum(coded))
        self.pool = Pool(dim, entries, len(model.groups.spans) if model else 0)

    @property
    def preassigns(self) -> bool:
        """Whether Python must choose buckets or candidates before each call of the kernel. If so,
        the kernel can follow only one plan at a time.
        """
        return self.model is None

    def preassign(
        self, queries: np.ndarray, plan: Plan, selection: Selection, stats: SearchStats | None
    ) -> dict[str, Any]:
        """The job's `preassigned`, and what goes with it. Here, the regions to probe."""
        assert self.hashing
        keys = region_keys(self.hashing.probe(queries, plan.probes))
        return {"preassigned": np.ascontiguousarray(keys.reshape(len(queries), -1))}

    def make_job(
        self, k: int, plans: np.ndarray, selection: Selection, **fields: Any
    ) -> tuple[np.ndarray, Any]:
        """A Job record, and the arrays that must be kept alive for as long as it is used."""
        views = self._views
        if selection.bitmaps is not None:
            views = join_records(SegmentView, [views])
            views["allowed"] = [address(bits) for bits in selection.bitmaps]
            views["masks"] = [address(masks) for masks in selection.masks] or 0
        masked = selection.masks and not self.preassigns
        fields = {
            "metric": self.metric.code,
            "dim": self.dim,
            "width": self.dim // self.metric.dims_per_value,
            "k": k,
            "segments": views,
            "segment_count": len(views),
            "model": self._model,
            "score_scale": self.model.projection.scale if self.model else 0,
            "plans": plans,
            "plan_count": len(plans),
            "excluded": selection.excluded,
            "leave_out": selection.leave_out,
            "allowed_share": selection.count / self.firsts[-1] if masked else 0,
        } | fields
        return make_record(Job, **fields), (fields, selection)

    def search(
        self,
        queries: np.ndarray,
        k: int,
        plans: np.ndarray | Plan | None,
        selection: Selection | None = None,
        *,
        numbered: bool = True,
        threads: int = 1,
        stats: SearchStats | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """By a schedule, by one plan, or exactly. With `numbered`, results are row numbers, not
        ids. A query that no plan was deep enough for is marked as `search_batch` describes.
        """
        schedule, chosen = as_schedule(plans, k), selection or Selection()
        ids, distances = np.empty((len(queries), k), np.int64), np.empty((len(queries), k), "f4")
        kernel = search_batch if len(schedule) else search_exact
        preassigning = kernel is search_batch and self.preassigns

        def search_run(run: slice) -> None:
            fields: dict[str, Any] = {"numbered": numbered}
            if chosen.starts is not None:
                fields["excluded_starts"] = chosen.starts[run]
            if preassigning:
                check_values(queries[run], "query", run.start)
                fields |= self.preassign(queries[run], Plan(*schedule.item()), chosen, stats)
                fields["preassigned_count"] = fields["preassigned"].shape[1]
                fields["model"] = self._model if self._has_uncoded_lists else None
            job, _alive = self.make_job(k, schedule, chosen, **fields)
            self._call(kernel, job, queries, run, ids, distances, stats)

        # Ctrl-C is heard between runs, and preassigned candidates are held for one run only.
        longest = 256
        if len(schedule) and self.model:
            longest = 1 + 50_000 // max(schedule["depth"][0], 24) if preassigning else MAX_BATCH
        spread(search_run, _split(len(queries), threads, longest), threads)
        return ids, distances

    def route(
        self,
        queries: np.ndarray,
        width: int,
        plan: Plan,
        projected: bool,
        threads: int = 1,
        selection: Selection | None = None,
        traits: np.ndarray | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Up to `width` buckets a query, best first, and the threshold that admits each. `traits`
        is filled with each query's entropy and offset.
        """
        how = width, as_plans(plan), selection or Selection()
        buckets = np.empty((len(queries), width), np.int64)
        costs = np.empty((len(queries), width), np.float32)

        def route_run(run: slice) -> None:
            own = None if traits is None else traits[run]
            job, _alive = self.make_job(*how, projected=projected, route_traits=own)
            self._call(route_batch, job, queries, run, buckets, costs, None)

        spread(route_run, _split(len(queries), threads, 8192), threads)
        return buckets, costs

    def _call(
        self,
        kernel: Kernel,
        job: np.ndarray,
        queries: np.ndarray,
        run: slice,
        ids: np.ndarray,
        distances: np.ndarray,
        stats: SearchStats | None,
    ) -> None:
        some, scratch = queries[run].astype(np.float32, copy=False), self.pool.borrow()
        if stats:
            scratch["scanned"] = scratch["reranked"] = 0
        status = kernel(job, scratch, some, len(some), ids[run], distances[run])
        if stats:
            stats.runs.append((scratch["scanned"].item(), scratch["reranked"].item()))
        self.pool.idle.append(scratch)
        if status < 0:
            raise bad_value("query", run.start - 1 - status, some[-1 - status])


def _split(count: int, threads: int, longest: int) -> list[slice]:
    even = count if threads == 1 else max(math.ceil(count / threads / 4), QUERIES_PER_THREAD)
    step = max(1, min(even, longest))
    return [slice(start, start + step) for start in range(0, count, step)]
