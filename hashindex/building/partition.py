"""A partition in training: where rows are stored, and the router that leads to them."""

from dataclasses import dataclass

import numpy as np

from hashindex.building.router_tables import Linear, make_model, make_router
from hashindex.calibration.ground_truth import GroundTruth
from hashindex.kernels.records import Plan
from hashindex.search.costs import price_buckets
from hashindex.state.model import Codebook, Model
from hashindex.state.projection import Projection

MAX_ROUTE = 512  # buckets that an estimate follows for each query
MAX_THRESHOLD = 6e4  # that float16 holds
RUN = 32_768  # queries routed at a time


@dataclass
class Partition:
    projection: Projection
    centres: np.ndarray
    groups: np.ndarray
    stored: np.ndarray
    """Each row's buckets: its primary one, any replicas, then -1."""
    shares: Linear
    """Minus the log of each bucket's share of a query's neighbours."""
    codebook: Codebook
    query_residuals: np.ndarray
    weight: float = 1.0
    """How many entries of the finished index each of `stored` stands for."""

    def count_entries(self) -> np.ndarray:
        counts = np.bincount(self.stored[self.stored >= 0], minlength=len(self.centres))
        return price_buckets(self.weight * counts, self.projection.metric)

    def make_model(self) -> Model:
        """Its router ranks buckets by their share for each row that must be scanned."""
        sizes = self.count_entries()
        costs = Linear(self.shares.weights, self.shares.bias + np.log(sizes))
        layout = self.projection, self.codebook, self.centres, self.groups
        return make_model(*layout, costs, sizes, self.query_residuals, self.projection.metric)

    def route(
        self,
        points: np.ndarray,
        width: int,
        threads: int,
        chosen: np.ndarray,
        groups: int | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """The likeliest `width` buckets of the `chosen` among projected queries, and the
        threshold that admits each.
        """
        model, width = self.make_model(), min(width, len(self.centres))
        plan = Plan(probes=width, groups=groups) if groups else model.by_count(width)
        router, shape = make_router(model), (len(chosen), width)
        buckets, thresholds = np.empty(shape, np.int32), np.empty(shape, np.float16)
        for run in (slice(start, start + RUN) for start in range(0, len(chosen), RUN)):
            buckets[run], costs = router.route(points[chosen[run]], width, plan, True, threads)
            thresholds[run] = costs.clip(-MAX_THRESHOLD, MAX_THRESHOLD)
        return buckets, thresholds

    def find_effort(self, truth: GroundTruth, recall: float) -> tuple[float, float]:
        """The threshold that reaches this share of ten neighbours, and the rows that it scans."""
        width = min(MAX_ROUTE, len(self.centres))
        router = make_router(self.make_model())
        routes, costs = router.route(truth.queries, width, Plan(probes=width), False)
        holds = (self.stored[truth.rows[:, :10], :, None] == routes[:, None, None]).any(axis=2)
        beyond = costs[np.isfinite(costs)].max(initial=0)
        needed = np.where(holds, np.minimum(costs, beyond)[:, None], beyond).min(axis=2)
        threshold = float(np.quantile(needed, recall))
        return threshold, float(
            self.count_entries()[routes[costs <= threshold]].sum() / len(routes)
        )
