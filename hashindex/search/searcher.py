"""Searching one snapshot: preparing a search once, running it, and escalating where it must."""

from collections.abc import Callable
from copy import replace
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from hashindex.core import constants, validation
from hashindex.core.errors import DamagedIndexError
from hashindex.core.results import Neighbours
from hashindex.kernels.language import address, join_records
from hashindex.kernels.records import Job
from hashindex.kernels.search import search_batch, search_exact
from hashindex.search.conditions import Conditions
from hashindex.search.exclusions import Exclusions
from hashindex.search.filters import EachQuery, Filter, as_filters
from hashindex.search.planning import EXACT, Schedule, schedule_by_probes, schedule_by_recall
from hashindex.search.scanners import make_scanner
from hashindex.search.scanners.native import QUERIES_PER_THREAD, NativeScanner, SearchStats
from hashindex.search.selection import Selection, count_eligible, find_excluded, select
from hashindex.state.snapshot import Snapshot

FLOAT32, INT64, UINT8 = np.dtype(np.float32), np.dtype(np.int64), np.dtype(np.uint8)
MAX_PREPARED = 256  # searches, for each filter
MAX_DIRECT = 2 * QUERIES_PER_THREAD  # queries: more are spread over threads


class Prepared(NamedTuple):
    """A search that needs only its queries."""

    kernel: Callable[..., int] | None
    """None if the scanner has work of its own to do before each call."""
    job: np.ndarray
    k: int
    schedule: Schedule
    selection: Selection
    keep_alive: Any
    """What the job points to."""

    def excluding(self, rows: np.ndarray, starts: np.ndarray) -> Prepared:
        job = join_records(Job, [self.job])
        job["excluded"], job["excluded_starts"] = address(rows), address(starts)
        selection = replace(self.selection, excluded=rows, starts=starts)
        return Prepared(self.kernel, job, self.k, self.schedule, selection, self)


type Cache = dict[tuple[Any, ...], Prepared]


class Searcher:
    def __init__(
        self,
        snapshot: Snapshot,
        scanner: str,
        gpu: int | None = None,
        previous: Searcher | None = None,
    ) -> None:
        """It takes over the conditions that the `previous` one has evaluated."""
        self.snapshot, self._scanner_name, self._gpu = snapshot, scanner, gpu
        self.calibration = snapshot.calibrations.get(scanner)
        self.conditions: Conditions = Conditions(
            snapshot.size, previous.conditions if previous else None
        )
        self._result_type = snapshot.settings.metric.result
        self._has_metadata = bool(snapshot.fields)
        self.prepared: Cache = {}
        self.filtered: WeakKeyDictionary[Filter, Cache] = WeakKeyDictionary()
        self._query_shape = (snapshot.settings.width,)
        self._is_packed = snapshot.settings.metric.is_packed
        self._idle: list[np.ndarray] = []  # the scanner's idle scratch records, once there is one
        self._signed = snapshot.id_type == "int64"

    @cached_property
    def scanner(self) -> NativeScanner:
        """Made at the first search, so that a run of adds does not pay for one each."""
        scanner = make_scanner(self.snapshot, self._scanner_name, self._gpu)
        self._idle = scanner.pool.idle
        return scanner

    def search_directly(self, queries: np.ndarray, prepared: Prepared) -> Neighbours | None:
        """Answer a few queries with the least Python. None if they need all of `search`."""
        kernel, job, k, _, _, _ = prepared
        if kernel is None:
            return None
        if queries.shape == self._query_shape:
            count, ids, distances = 1, np.empty(k, INT64), np.empty(k, FLOAT32)
        elif queries.shape[1:] == self._query_shape and (count := len(queries)) < MAX_DIRECT:
            ids, distances = np.empty((count, k), INT64), np.empty((count, k), FLOAT32)
        else:
            return None
        given = queries
        if self._is_packed:
            if queries.dtype != UINT8:  # the shape of any other type may mean something else
                return None
            given = queries.astype(FLOAT32, "C")  # the kernels take every query as floats
        elif queries.dtype is not FLOAT32 or not queries.flags.c_contiguous:
            given = queries = validation.as_array(queries, "queries")
        try:
            scratch = self._idle.pop()
        except IndexError:
            scratch = self.scanner.pool.borrow()
        unsettled = kernel(job, scratch, given, count, ids, distances)
        self._idle.append(scratch)
        if unsettled:
            validation.check_values(queries := queries.reshape(count, -1), "query")
            found = ids.reshape(count, k), distances.reshape(count, k)
            self._escalate(queries, prepared, found, numbered=self.snapshot.id_type == "str")
        if self._has_metadata:
            return self._finish(ids, distances)
        named = ids if self._signed else self._to_ids(ids)
        return tuple.__new__(self._result_type, (named, distances))

    def result(self, ids: np.ndarray, distances: np.ndarray) -> Neighbours:
        """Results that can read their metadata from this snapshot, whatever happens later."""
        found = tuple.__new__(self._result_type, (ids, distances))
        if self._has_metadata:
            found._stored = self.snapshot.look_up_metadata, ids.copy()
        return found

    def _finish(self, found: np.ndarray, distances: np.ndarray) -> Neighbours:
        """As `result`, from what the kernel gives. Rows that it names need no look-up."""
        result = self.result(found if self._signed else self._to_ids(found), distances)
        if self._has_metadata and self.snapshot.id_type == "str":
            result._stored = self.snapshot.read_metadata, found
        return result

    def _to_ids(self, found: np.ndarray) -> np.ndarray:
        """The kernel gives integer ids itself, and row numbers where they are strings."""
        if self.snapshot.id_type == "str":
            return self.snapshot.ids(found)
        return found.view(np.uint64) if self.snapshot.id_type == "uint64" else found

    def search(
        self,
        queries: Any,
        k: Any,
        recall: Any = None,
        probes: Any = None,
        allow: Any = None,
        exclude: Any = None,
        threads: Any = None,
        stats: SearchStats | None = None,
        numbered: bool = False,
    ) -> Neighbours:
        """With `numbered`, results hold row numbers in place of ids."""
        snapshot = self.snapshot
        queries, bare = as_queries(queries, snapshot.settings)
        k = validation.whole("k", k, 1)
        threads = None if threads is None else validation.as_threads(threads)
        if probes is not None and recall is not None:
            raise ValueError("give recall or probes, not both")
        probes = 0 if probes is None else validation.whole("probes", probes, 1)
        recall = None if recall is None else validation.as_recall(recall)
        allow, excludes = as_filters(allow, exclude, len(queries), snapshot)
        if isinstance(allow, EachQuery):
            how = {"recall": recall, "probes": probes or None, "threads": threads, "stats": stats}
            rows, distances = self._search_groups(queries, k, allow, excludes, **how)
            rows, distances = (rows[0], distances[0]) if bare else (rows, distances)
            if numbered:
                return self._result_type(rows, distances)
            return self.result(snapshot.ids(rows), distances)
        if excludes is None:
            prepared = self._prepare(k, recall, probes, allow, False)
        else:
            own = find_excluded(snapshot, excludes)
            prepared = self._prepare(k, recall, probes, allow, True).excluding(*own)
            if prepared.k + excludes.longest > prepared.selection.count:
                # The result is as wide as the best-served query's.
                k = min(k, int(count_eligible(snapshot, prepared.selection).max(initial=0)))
                prepared = self._prepare(k, recall, probes, allow, True).excluding(*own)
        _check_size(len(queries), prepared.k)
        direct = not (stats or numbered)
        if direct and (found := self.search_directly(queries[0] if bare else queries, prepared)):
            return found
        threads = threads or (
            validation.as_threads(None) if len(queries) > QUERIES_PER_THREAD else 1
        )
        as_rows = numbered or snapshot.id_type == "str"
        rows, distances = self._scan(
            queries, prepared, numbered=as_rows, threads=threads, stats=stats
        )
        rows, distances = (rows[0], distances[0]) if bare else (rows, distances)
        return self._result_type(rows, distances) if numbered else self._finish(rows, distances)

    def _search_groups(
        self, queries: np.ndarray, k: int, allow: EachQuery, excludes: Exclusions | None, **how: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        """Rows and distances, padded to one width. Queries that share a filter go together."""
        validation.check_values(queries, "query")
        _check_size(len(queries), k := min(k, self.snapshot.size))
        groups: dict[Filter | None, list[int]] = {}
        for number, each in enumerate(allow):
            groups.setdefault(each, []).append(number)
        found = []
        for each, numbers in groups.items():
            own = excludes and excludes.of_queries(np.array(numbers))
            asked = queries[numbers], max(k, 1)
            found.append(self.search(*asked, allow=each, exclude=own, numbered=True, **how))
        shape = len(queries), max((each.ids.shape[1] for each in found), default=k)
        rows, distances = np.full(shape, -1), np.full(shape, np.inf, np.float32)
        for numbers, (own_rows, own_distances) in zip(groups.values(), found, strict=True):
            place = numbers, slice(own_rows.shape[1])
            rows[place], distances[place] = own_rows, own_distances
        return rows, distances

    def _prepare(
        self, k: int, recall: float | None, probes: int, allow: Filter | None, excluding: bool
    ) -> Prepared:
        cache = self.prepared if allow is None else self.filtered.setdefault(allow, {})
        key = (k, recall, probes, excluding) if probes or excluding else (k, recall)
        if prepared := cache.get(key):
            return prepared
        snapshot, scanner = self.snapshot, self.scanner
        selection = select(snapshot, allow, masked=not probes)
        selection.starts = np.zeros(1, np.int64) if excluding else None
        if not (k := min(k, selection.count)):
            schedule = EXACT
        elif probes:
            schedule = schedule_by_probes(snapshot, self.calibration, k, probes, selection)
        else:
            recall = recall or snapshot.settings.recall
            schedule = schedule_by_recall(snapshot, self.calibration, k, recall, selection)
        kernel = search_batch if len(schedule.plans) else search_exact
        direct = k and not (kernel is search_batch and scanner.preassigns)
        job, alive = scanner.make_job(
            k, schedule.plans, selection, numbered=snapshot.id_type == "str"
        )
        if len(cache) >= MAX_PREPARED:
            cache.clear()
        prepared = Prepared(kernel.native if direct else None, job, k, schedule, selection, alive)
        cache[key] = prepared
        return prepared

    def _scan(self, queries: np.ndarray, prepared: Prepared, **how: Any) -> tuple[np.ndarray, ...]:
        k, (plans, start), selection = prepared.k, prepared.schedule, prepared.selection
        if not k or not len(queries):
            validation.check_values(queries, "query")
            return np.empty((len(queries), k), np.int64), np.empty((len(queries), k), np.float32)
        first = plans[start : start + 1] if self.scanner.preassigns else plans
        found = self.scanner.search(queries, k, first, selection, **how)
        self._escalate(queries, prepared, found, **how)
        return found

    def _escalate(self, queries: np.ndarray, prepared: Prepared, found: Any, **how: Any) -> None:
        """Answer, in place, the queries that the kernel left unsettled. It has followed the whole
        schedule unless the scanner preassigns, so most often only exact search is left.

        An unsettled query has NaN as its first distance, and the depth it needs as its first row.
        """
        k, selection, schedule = prepared.k, prepared.selection, prepared.schedule
        (rows, distances), plans = found, schedule.plans[schedule.start :]
        # Shallower plans go first, so that all the queries that need one plan share one pass.
        for step in range(1 if self.scanner.preassigns else len(plans), len(plans) + 1):
            if not len(waiting := np.flatnonzero(np.isnan(distances[:, 0]))):
                break
            plan = plans[step : step + 1]
            if len(plan) and not len(waiting := waiting[rows[waiting, 0] <= plan["depth"]]):
                continue
            rows[waiting], distances[waiting] = self.scanner.search(
                queries[waiting], k, plan, selection.of_queries(waiting), **how
            )
        if np.isinf(distances[:, -1]).any():
            counts = k if selection.starts is None else count_eligible(self.snapshot, selection)
            if (np.isfinite(distances).sum(axis=1) < np.minimum(counts, k)).any():
                raise DamagedIndexError(
                    "the stored vectors give no distances; run `hashindex verify`"
                )


def _check_size(queries: int, k: int) -> None:
    if k * queries > constants.MAX_RESULTS:
        raise ValueError(f"one call returns at most {constants.MAX_RESULTS:,} results; split it")


def as_queries(values: Any, settings: Any, what: str = "queries") -> tuple[np.ndarray, bool]:
    """`as_matrix`, for an index with these settings. A table's columns are matched by name."""
    if type(values) is not np.ndarray:
        from hashindex.formats.frames import vectors_and_ids

        values = vectors_and_ids(values, settings, with_ids=False).vectors
    return settings.metric.as_matrix(values, settings.dim, what)
