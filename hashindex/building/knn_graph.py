"""The neighbours of many queries at once, by the buckets as they stand."""

from collections.abc import Callable, Iterable

import numpy as np

from hashindex.calibration.ground_truth import GroundTruth
from hashindex.calibration.sweep import ParameterSweep
from hashindex.core.threads import spread
from hashindex.core.vectors import chunks
from hashindex.kernels.descent import search_two_hops
from hashindex.kernels.graph import add_reverse_edges
from hashindex.kernels.records import Plan
from hashindex.search.planning import as_plans
from hashindex.search.scanners.native import NativeScanner
from hashindex.search.selection import Selection

# The neighbours that a graph misses are the ones that need replicas. The last few cost a search
# far more than they cost a round of NN-descent, which also owes nothing to the router's faults.
RECALL, FIRST_RECALL = 0.99, 0.87  # of the search, without that round and before it
FOLLOWED = 24  # of a row's neighbours, in that round
MAX_BYTES = 2e6  # that a CPU reads for each query
GPU_PROBES = 64


def find_neighbours(
    scanner: NativeScanner,
    list_batches: Callable[[], Iterable[np.ndarray]],
    training_rows: np.ndarray,
    truth: GroundTruth,
    threads: int,
) -> np.ndarray:
    """As many for each query as `truth` has. The first queries are the `training_rows`, and the
    queries of a batch should lie close together.
    """
    mutual = scanner.metric.is_distance  # under inner product, neighbours seldom are
    recall = FIRST_RECALL if mutual else RECALL
    plan = ParameterSweep(scanner, truth, threads).find_affordable(recall, MAX_BYTES)
    plan = plan._replace(checks_depth=False)
    results = (scanner.search(batch, truth.k, plan, threads=threads) for batch in list_batches())
    pairs = [(rows.astype(np.int32), distances) for rows, distances in results]
    found, distances = map(np.concatenate, zip(*pairs, strict=True))
    if mutual:
        places = np.full(scanner.firsts[-1] + 1, -1)
        places[training_rows] = np.arange(len(training_rows))
        add_reverse_edges(training_rows, places, found, distances)
        _search_two_hops(scanner, list_batches(), places, found, distances, threads)
        add_reverse_edges(training_rows, places, found, distances)
    return found


def _search_two_hops(
    scanner: NativeScanner,
    batches: Iterable[np.ndarray],
    places: np.ndarray,
    found: np.ndarray,
    distances: np.ndarray,
    threads: int,
) -> None:
    """In place. A batch sees what the earlier ones have found, but not its own changes, so the
    result is the same on any number of threads.
    """
    job, _alive = scanner.make_job(found.shape[1], as_plans(Plan()), Selection(), numbered=True)

    def search(arrays: tuple[np.ndarray, ...]) -> None:
        (queries, rows, known), scratch = arrays, scanner.pool.borrow()
        search_two_hops(job, scratch, queries, len(queries), rows, known, found, places, FOLLOWED)
        scanner.pool.idle.append(scratch)

    end = 0
    for batch in batches:
        run = slice(end, end := end + len(batch))
        arrays = batch.astype(np.float32, copy=False), found[run].astype(np.int64), distances[run]
        spread(search, zip(*(np.array_split(x, 4 * threads) for x in arrays), strict=True), threads)
        found[run] = arrays[1]


def find_neighbours_on_gpu(
    scanner: NativeScanner, batches: Iterable[np.ndarray], k: int, threads: int, gpu: str
) -> np.ndarray:
    """Every query of a batch meets every row of the buckets that any of them probes."""
    from hashindex.training.dense import DeviceRows

    model, (segment,), metric = scanner.model, scanner.segments, scanner.metric
    assert model and segment.buckets
    rows, centre = segment.rows, model.projection.centre
    centred = (centre(rows.take(run)) for run in chunks(rows.count, rows.dim))
    uploaded = DeviceRows(centred, (rows.count, rows.dim), metric.is_distance, gpu)
    buckets, members = segment.buckets.entries()
    probes, found = min(GPU_PROBES, model.buckets), []
    for queries in batches:
        probed = scanner.route(queries, probes, model.by_count(probes), False, threads)[0]
        wanted = np.zeros(rows.count, bool)
        wanted[members[np.isin(buckets, probed, kind="table")]] = True
        asked = metric.place_queries(queries, centre)
        found.append(uploaded.search(asked, np.flatnonzero(wanted), k))
    return np.concatenate(found, dtype=np.int32)
