"""Learned routing: settle, find neighbours, train the router, place copies, encode."""

import dataclasses
from dataclasses import dataclass

import numpy as np

from hashindex.building.assemble import Linear, assemble, group_buckets, router_of
from hashindex.building.calibrate import calibrate
from hashindex.building.encode import encode_rows, train_codebook
from hashindex.building.exam import Paper
from hashindex.building.means import means
from hashindex.building.options import Options
from hashindex.building.place import place
from hashindex.building.settle import Settler
from hashindex.building.sizing import CodeSizing, bucket_count
from hashindex.calibration import plan_of
from hashindex.model import Buckets, Model
from hashindex.rows import unit
from hashindex.scan.compiling import jit
from hashindex.scan.native import NativeScanner, Plan
from hashindex.segment import Segment
from hashindex.space import Space

NEIGHBOURS = 32
GRAPH_RECALL = 0.98
TAUGHT_NEIGHBOURS = 16
CANDIDATES = 48  # buckets in each example's softmax
BUCKET_PRICE = 20  # of opening a bucket, in rows scanned
PLACING_RECALL = 0.86
MOST_PROBES = 64
ROUNDS = "tmtpt"
EPOCHS = 1.5
LEAST_STEPS = 60


@jit
def _count_hits(
    wanted: np.ndarray, stored: np.ndarray, chosen: np.ndarray, hits: np.ndarray
) -> None:
    """Credit each wanted row to the first chosen bucket that stores it."""
    rank = np.full(max(stored.max(), chosen.max()) + 2, chosen.shape[1])
    for query in range(len(wanted)):
        for j in range(chosen.shape[1]):
            rank[chosen[query, j]] = j
        for row in wanted[query]:
            first = chosen.shape[1]
            for copy in range(stored.shape[1]):
                first = min(first, rank[stored[row, copy]])
            if first < chosen.shape[1] and row >= 0:
                hits[query, first] += 1
        for j in range(chosen.shape[1]):
            rank[chosen[query, j]] = chosen.shape[1]


@dataclass
class Learner:
    """One segment's rows on their way into buckets. `held` rows never act as queries."""

    segment: Segment
    space: Space
    exam: dict[int, Paper]
    held: np.ndarray
    real_queries: np.ndarray
    options: Options
    rng: np.random.Generator

    def learn(self, regions: np.ndarray) -> tuple[Model, Buckets]:
        rows, step = self.segment.rows, self.options.step
        step("settling")
        self.paper = self.exam[100].part(400, NEIGHBOURS)
        sizing = CodeSizing.measure(self.space, rows, self.exam[1000])
        widths = range(16, self.space.width + 1, 16)
        width, self.parts = sizing.best(6 * rows.count**0.5, widths)
        self.space = self.space.narrowed(width)
        self.points, self.rest = self.space.project_rows(rows)
        trainable = np.setdiff1d(np.arange(rows.count), self.held)
        settler = Settler(self.space, self.parts, self.rng, self.options.threads)
        buckets = bucket_count(rows.count)
        self.centres, home = settler.settle(self.points, trainable, regions, buckets)
        self.stored = home[:, None].astype(np.int32)
        self.groups = group_buckets(self.centres, self.space.metric, self.rng)
        self.askers = trainable[
            np.argsort(self.groups[home[trainable]] * len(home) + home[trainable])
        ]
        self.queries = self.project_queries()
        self.train_codebook()
        self.costs = self.tempered(Linear.by_distance(self.centres, self.space.metric))

        step("finding neighbours")
        self.graph = self.find_neighbours()
        for action in ROUNDS:
            step(
                {"t": "training the router", "m": "training the router", "p": "placing copies"}[
                    action
                ]
            )
            {"t": self.train_router, "m": self.move_home, "p": self.place_copies}[action]()

        step("encoding")
        centres, sizes = means(self.points[trainable], self.stored[trainable], len(self.centres))
        self.centres = np.where(sizes[:, None] > 0, centres, self.centres)
        self.parts = sizing.best(self.scanned_at(0.95)[1], range(width, width + 1))[1]
        self.train_codebook()
        model = self.model()
        return model, encode_rows(model, self.points, self.rest, self.stored, self.options.threads)

    def project_queries(self) -> np.ndarray:
        """What the router is taught on: the rows that may ask, then the user's own queries."""
        rows = self.segment.rows
        if self.space.metric == "ip":
            runs = np.array_split(self.askers, 1 + rows.count // 4096)
            asked = [self.space.project_queries(rows.take(run)) for run in runs]
        else:
            asked = [self.points[self.askers]]
        return np.concatenate([*asked, self.space.project_queries(self.real_queries)])

    def train_codebook(self) -> None:
        some = self.rng.integers(len(self.askers), size=4096)
        rows, by_direction = self.askers[some], self.space.metric == "ip"
        last_copy = (self.stored[rows] >= 0).sum(axis=1) - 1
        centres = self.centres[self.stored[rows, self.rng.integers(last_copy + 1)]]
        residuals = centres - self.points[rows]
        self.strays = self.queries[some] - 0.5 * unit(centres) if by_direction else -residuals
        directions = self.strays if by_direction else unit(residuals)
        self.codebook = train_codebook(residuals, directions, self.parts, self.rng)

    def sizes(self) -> np.ndarray:
        counts = np.bincount(self.stored[self.stored >= 0], minlength=len(self.centres))
        return (counts + BUCKET_PRICE).astype(np.float32)

    def model(self, per_row: bool = True) -> Model:
        """With the router as it stands: by each bucket's share per row stored, or by its share."""
        sizes = self.sizes()
        costs = Linear(self.costs.weights, self.costs.bias + per_row * np.log(sizes))
        return assemble(
            *(self.space, self.codebook, self.centres, self.groups, costs, sizes, self.strays),
            by_direction=self.space.metric == "ip",
        )

    def route(
        self, queries: np.ndarray, width: int, plan: Plan, per_row: bool = True
    ) -> tuple[np.ndarray, np.ndarray]:
        groups = int(self.groups.max()) + 1
        plan = plan._replace(groups=12 + int(groups**0.7))
        return router_of(self.model(per_row)).route(
            queries, width, plan, True, self.options.threads
        )

    def reach(self, paper: Paper) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The exam's routes with their surprises, and which of their buckets hold each neighbour."""
        width = min(256, len(self.centres))
        routes, surprises = router_of(self.model()).route(
            paper.queries, width, Plan(probes=width), False
        )
        return (
            routes,
            surprises,
            (self.stored[paper.rows][..., None] == routes[:, None, None]).any(axis=2),
        )

    def tempered(self, costs: Linear) -> Linear:
        """Distances, scaled so that their softmax best predicts where neighbours are."""
        queries = self.space.project_queries(self.paper.queries)
        raw = (queries @ costs.weights.T + costs.bias).astype(np.float64)
        raw -= raw.min(axis=1, keepdims=True)
        wanted = np.take_along_axis(raw, self.stored[self.paper.rows, 0], 1).mean(axis=1)
        near = np.partition(raw, min(255, raw.shape[1] - 1), axis=1)[:, :256]
        sharpness = 2.0 ** np.arange(-3, 6, 0.5) / max(np.median(near), 1e-12)
        losses = [(t * wanted + np.log(np.exp(-t * near).sum(axis=1))).mean() for t in sharpness]
        best = np.float32(sharpness[np.argmin(losses)])
        return Linear(best * costs.weights, best * costs.bias + 0 * np.log(self.sizes()))

    def scanned_at(self, recall: float) -> tuple[float, float]:
        """The threshold that reaches this share of ten neighbours, and the rows that it scans."""
        routes, surprises, holds = self.reach(self.paper.part(400, 10))
        needed = np.where(holds, surprises[:, None], surprises[np.isfinite(surprises)].max()).min(
            axis=2
        )
        threshold = float(np.quantile(needed, recall))
        return threshold, float(self.sizes()[routes[surprises <= threshold]].sum() / len(routes))

    def find_neighbours(self) -> np.ndarray:
        model, rows, threads = self.model(False), self.segment.rows, self.options.threads
        buckets = encode_rows(model, self.points, self.rest, self.stored, threads)
        segments = [dataclasses.replace(self.segment, buckets=buckets)]
        scanner = NativeScanner(rows.dim, self.space.metric, segments, model)
        rungs = calibrate(scanner, [self.paper], threads, enough=GRAPH_RECALL).rungs
        plan = plan_of(rungs[-1])
        graph = np.empty((len(self.queries), NEIGHBOURS), np.int32)
        for start in range(0, len(self.askers), 16384):
            asked = rows.take(self.askers[start : start + 16384])
            graph[start : start + len(asked)] = scanner.search(
                asked, NEIGHBOURS, plan, threads=threads
            )[0]
        graph[len(self.askers) :] = scanner.search(
            self.real_queries, NEIGHBOURS, plan, threads=threads
        )[0]
        return graph

    def train_router(self) -> None:
        from hashindex.training.router import BATCH, train_router

        width = min(CANDIDATES, len(self.centres))
        steps = max(LEAST_STEPS, round(EPOCHS * len(self.queries) / BATCH))
        chosen = self.route(self.queries, width, Plan(probes=width))[0].astype(np.int32)
        numbers = np.flatnonzero(chosen[:, -1] >= 0)
        chosen, hits = chosen[numbers], np.zeros((len(numbers), width), np.uint8)
        _count_hits(self.graph[numbers, 1 : 1 + TAUGHT_NEIGHBOURS], self.stored, chosen, hits)
        order = chosen.argsort(axis=1)
        examples = numbers, *(np.take_along_axis(x, order, 1) for x in (chosen, hits))
        self.costs = Linear(
            *train_router(
                self.costs.weights,
                self.costs.bias,
                self.queries,
                examples,
                steps,
                self.options.device,
                int(self.rng.integers(2**31)),
            )
        )

    def move_home(self) -> None:
        if self.space.metric != "ip":
            order = np.argsort(self.stored[:, 0])
            self.stored[order, 0] = self.route(self.points[order], 1, Plan(probes=1))[0][:, 0].clip(
                0
            )

    def place_copies(self) -> None:
        width = min(MOST_PROBES, len(self.centres))
        plan = Plan(self.scanned_at(PLACING_RECALL)[0])
        probes = self.route(self.queries, width, plan)[0].astype(np.int32)
        self.stored = place(
            self.graph, probes, self.stored[:, 0], len(self.centres), self.options.threads
        )
