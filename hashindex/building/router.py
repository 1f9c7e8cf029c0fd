"""Learning the model: buckets, then a neighbour graph, then the router and the replicas."""

from collections.abc import Iterator
from copy import replace
from functools import partial
from itertools import chain

import numpy as np

from hashindex.building.coarse import CoarseQuantizer
from hashindex.building.distance_router import SPHERE_SAMPLE, fit_distance_router
from hashindex.building.encode import encode_rows, train_codebook
from hashindex.building.knn_graph import find_neighbours, find_neighbours_on_gpu
from hashindex.building.partition import Partition
from hashindex.building.replicate import predict_probes, replicate
from hashindex.building.router_tables import Linear, group_buckets, make_distance_model
from hashindex.building.sizing import CodeSizing, RouterSizing
from hashindex.building.soar import MEAN_BUCKETS
from hashindex.building.source import Sample
from hashindex.core.options import Options
from hashindex.core.vectors import chunks, normalize, squares
from hashindex.kernels.graph import count_hits
from hashindex.search.scanners.native import NativeScanner
from hashindex.state.lists import Buckets
from hashindex.state.model import Model
from hashindex.state.projection import Projection
from hashindex.training.kmeans import compute_means
from hashindex.training.runtime import has_torch, import_torch, try_gpu

NEIGHBOURS = 32
TRUTH_QUERIES = 400
ROUTE_WIDTH = 64  # buckets that are considered for each training query
MIN_SOFTMAX = 32  # of those, in its softmax
EPOCHS, MIN_STEPS = 1.5, 50
REPLICA_RECALLS = 0.7, 0.96  # replicas are placed for searches at any recall between these
COMPACT_PRICE = 1.4  # of a replica, when the user has asked for a small index
SIZING_RECALL = 0.97  # that codes are sized for
UNSPILLED_SIZING_RECALL = 0.93  # the same, before SOAR's replicas lift it
MAX_QUERIES_PER_BUCKET = 1000


class ModelTrainer:
    def __init__(
        self,
        sample: Sample,
        projection: Projection,
        sizing: CodeSizing | RouterSizing,
        options: Options,
        rng: np.random.Generator,
    ) -> None:
        self.sample, self.metric = sample, projection.metric
        self.sizing, self.options, self.rng = sizing, options, rng
        self.rows, self.truth = sample.segment.rows, sample.truth.head(TRUTH_QUERIES, NEIGHBOURS)
        self.points, self.left_out = projection.project_rows(self.rows)
        self.projection = projection.covering(self.points)
        self.training_rows = np.delete(np.arange(self.rows.count), sample.held_out)

    def cluster(self, buckets: int, subquantizers: int, passes: int) -> None:
        """Make the buckets, with each row in one, and a router that goes by distance."""
        sample, projection, rng, rows = self.sample, self.projection, self.rng, self.training_rows
        starts, codes = sample.starts, sample.segment.codes
        if starts is None:
            starts = codes.values[:, 0] if codes else np.zeros(self.rows.count, np.uint64)
        coarse = CoarseQuantizer(projection, subquantizers, rng, self.options.threads)
        streams = [map(projection.project, batches) for batches in sample.streams]
        centres = coarse.fit(self.points, rows, starts, buckets, passes, streams)
        primary = coarse.assign(self.points, starts, centres)
        groups, stored = group_buckets(centres, rng), primary[:, None].astype(np.int32)
        # Rows are searched for bucket by bucket, so each finds the last one's in cache.
        rows = rows[np.lexsort((primary[rows], groups[primary[rows]]))]
        # Identical rows cannot be split up, and searching for all of them would cost their square.
        early = primary[rows] != np.roll(primary[rows], MAX_QUERIES_PER_BUCKET)
        self.training_rows = rows[early | (np.arange(len(rows)) < MAX_QUERIES_PER_BUCKET)]
        runs = chunks(*self.points.shape)
        errors = np.concatenate([squares(self.points[run] - centres[primary[run]]) for run in runs])
        spreads, sizes = compute_means(errors[:, None], primary, len(centres))
        some, sizes = self.points[rng.choice(rows, SPHERE_SAMPLE)], sizes + 3
        asked = projection.project_queries(self.truth.queries), stored[self.truth.rows]
        costs = fit_distance_router(self.metric, centres, spreads[:, 0], sizes, some, *asked)
        shares = Linear(costs.weights, (costs.bias - np.log(sizes)).astype(np.float32))
        assert coarse.codebook
        residuals = self._sample_residuals(centres, stored)[2]
        self.partition = Partition(
            projection, centres, groups, stored, shares, coarse.codebook, residuals
        )

    def make_distance_model(self, growth: float) -> Model:
        """A model for SOAR to place rows with, whose codes are sized for after this growth."""
        partition = self.partition
        partition.weight = MEAN_BUCKETS * growth * self.sample.total / self.rows.count
        self._size_codes(UNSPILLED_SIZING_RECALL)
        layout = self.projection, partition.codebook, partition.centres, partition.groups
        return make_distance_model(*layout, partition.query_residuals)

    def train_router(self, real_queries: np.ndarray, compact: bool) -> tuple[Model, Buckets]:
        """The training queries are the rows, then the user's. A `compact` index replicates less."""
        step, partition, threads = self.options.step, self.partition, self.options.threads
        self.real_queries = real_queries
        self.queries, self.numbers = self._list_queries()
        route = partial(partition.route, self.queries, ROUTE_WIDTH, threads, self.numbers)
        step("finding neighbours")
        neighbours = self._find_neighbours()
        step("training the router")
        self._fit_router(neighbours, route()[0])
        step("replicating")
        for _ in range(2):  # the router and the replicas each adapt to the other
            self._replicate(neighbours, *route(), COMPACT_PRICE if compact else 1)
            self._fit_router(neighbours, route()[0])  # replicas change the buckets' order
        self._store_where_probed(2, 2 + int(partition.groups.max() ** 0.5))  # as at a low recall
        self._store_where_probed()

        step("encoding")
        labels = np.full_like(partition.stored, -1)
        labels[self.training_rows] = partition.stored[self.training_rows]
        centres, sizes = compute_means(self.points, labels, len(partition.centres))
        partition.centres = np.where(sizes[:, None] > 0, centres, partition.centres)
        return self._encode(SIZING_RECALL)

    def _list_queries(self) -> tuple[np.ndarray, np.ndarray]:
        """Projected queries, and which of them to train on, in order."""
        if self.metric.is_distance and not len(self.real_queries):
            return self.points, self.training_rows
        runs = np.array_split(self.training_rows, 1 + len(self.training_rows) // 4096)
        real = self.projection.project_queries(self.real_queries)
        queries = np.concatenate([*map(self._project_as_queries, runs), real])
        return queries, np.arange(len(queries))

    def _project_as_queries(self, rows: np.ndarray) -> np.ndarray:
        if self.metric.is_distance:
            return self.points[rows]
        return self.projection.project_queries(self.rows.take(rows))

    def _sample_residuals(self, centres: np.ndarray, stored: np.ndarray) -> tuple[np.ndarray, ...]:
        """For some rows: what their codes must hold, the directions in which errors in that matter,
        and how the rows differ, as queries, from what their buckets expect.
        """
        rows = self.rng.choice(self.training_rows, 3072)
        centres = centres[stored[rows, self.rng.integers((stored[rows] >= 0).sum(axis=1))]]
        of_queries = self._project_as_queries(rows) - self.metric.expect_queries(centres)
        directions = normalize(of_queries) if self.metric.is_distance else of_queries
        return centres - self.points[rows], directions, of_queries

    def _size_codes(self, recall: float) -> None:
        """Train codes of the size that suits searches at this recall."""
        partition, dim = self.partition, self.projection.reduced_dim
        _, subquantizers = self.sizing.choose(partition.find_effort(self.truth, recall)[1], [dim])
        *sample, partition.query_residuals = self._sample_residuals(
            partition.centres, partition.stored
        )
        partition.codebook = train_codebook(sample[0], sample[1], subquantizers, self.rng)

    def _encode(self, recall: float) -> tuple[Model, Buckets]:
        self._size_codes(recall)
        model, rows = (
            self.partition.make_model(),
            (self.points, self.left_out, self.partition.stored),
        )
        encode = partial(encode_rows, model, *rows, self.options.threads)
        return model, try_gpu(encode, self.options.device)

    def _find_neighbours(self) -> np.ndarray:
        """Of the training queries, by searching the index as it stands."""
        rows, own, threads = self.rows, self.training_rows, self.options.threads
        model, buckets = self._encode(UNSPILLED_SIZING_RECALL)
        segments = [replace(self.sample.segment, buckets=buckets)]
        scanner = NativeScanner(rows.dim, self.metric, segments, model)

        def batches() -> Iterator[np.ndarray]:
            runs = np.array_split(own, 1 + len(own) // 16384)
            return filter(len, chain(map(rows.take, runs), [self.real_queries]))

        def find(gpu: str | None) -> np.ndarray:
            if gpu:
                return find_neighbours_on_gpu(scanner, batches(), self.truth.k, threads, gpu)
            return find_neighbours(scanner, batches, own, self.truth, threads)

        return try_gpu(find, self.options.device)

    def _fit_router(self, neighbours: np.ndarray, routes: np.ndarray) -> None:
        """Train it to predict which of each training query's likely buckets hold its neighbours."""
        if not has_torch():
            return
        import_torch()
        from hashindex.training.router import BATCH, train_router

        partition, options = self.partition, self.options
        probes = partition.find_effort(self.truth, 0.92)[1] / partition.count_entries().mean()
        width = min(int(np.clip(probes, MIN_SOFTMAX, ROUTE_WIDTH)), routes.shape[1])
        full = routes[:, width - 1] >= 0
        if not full.any():
            return
        chosen, hits = routes[full, :width].copy(), np.zeros((full.sum(), width), np.uint8)
        ranks = np.full(len(partition.centres) + 1, width)
        count_hits(neighbours[full, 1:], partition.stored, chosen, hits, ranks)
        order = chosen.argsort(axis=1)
        examples = self.numbers[full], *(np.take_along_axis(x, order, 1) for x in (chosen, hits))
        steps = max(MIN_STEPS, round(EPOCHS * len(routes) / BATCH))
        start, seed = (partition.shares.weights, partition.shares.bias), self.rng.integers(2**31)
        with options.limits(len(self.points)):
            trained = train_router(*start, self.queries, examples, steps, options.device, int(seed))
        partition.shares = Linear(*trained)

    def _store_where_probed(self, width: int = 1, groups: int | None = None) -> None:
        """Make each row find itself. Unless it is in one of the first `width` buckets that a search
        for it probes, it goes into the first: in a spare place, or else for its last replica.
        """
        if self.metric.is_distance:
            stored, order = self.partition.stored, np.argsort(self.partition.stored[:, 0])
            first = self.partition.route(self.points, width, self.options.threads, order, groups)[0]
            present = (stored[order, :, None] == first[:, None]).any(axis=(1, 2))
            absent = (first[:, 0] >= 0) & ~present
            rows = order[absent]
            spare = np.minimum((stored[rows] >= 0).sum(axis=1), stored.shape[1] - 1)
            stored[rows, spare] = first[absent, 0]

    def _replicate(
        self, neighbours: np.ndarray, routes: np.ndarray, thresholds: np.ndarray, price: float
    ) -> None:
        partition, threads = self.partition, self.options.threads
        buckets, primary = len(partition.centres), partition.stored[:, 0].copy()
        low, high = (partition.find_effort(self.truth, recall)[0] for recall in REPLICA_RECALLS)
        if self.metric.is_distance:  # a row is best kept where a search for it looks first
            primary[self.training_rows] = routes[: len(self.training_rows), 0].clip(0)
        probes = predict_probes(routes, thresholds, low, high)
        partition.stored = replicate(neighbours, *probes, primary, buckets, price, threads)
