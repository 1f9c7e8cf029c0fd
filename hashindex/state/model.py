"""The projection, the product quantizer and the router, in the form that the kernels read."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hashindex.core.metrics import Metric
from hashindex.core.part import Part, require, require_array
from hashindex.kernels import tables
from hashindex.kernels.language import make_record
from hashindex.kernels.records import ModelView, Plan
from hashindex.state.lists import Buckets
from hashindex.state.projection import Projection


@dataclass(eq=False)
class Codebook(Part):
    """Sixteen codewords for each subspace: the dimensions between two `bounds`."""

    bounds: np.ndarray
    codewords: np.ndarray
    error: float = 0.0
    """The deviation of a coded score, per unit of scale and of the query's distance."""

    @property
    def subquantizers(self) -> int:
        return len(self.bounds) - 1

    @property
    def gain(self) -> float:
        """The product g of a unit vector with its code. Codewords are means, so the code's squared
        length is g too, and the g - g**2 of it that points elsewhere causes the `error`.
        """
        return 0.5 + max(0.25 - len(self.codewords) * self.error**2, 0) ** 0.5

    @property
    def subspaces(self) -> np.ndarray:
        return np.repeat(np.arange(self.subquantizers), np.diff(self.bounds))

    def check(self, reduced_dim: int) -> None:
        require_array(self.bounds, "code bounds", np.int32, None)
        require_array(self.codewords, "codewords", np.float32, reduced_dim, 16)
        require(
            0 < self.subquantizers <= reduced_dim and self.subquantizers % 8 == 0,
            "the codes have the wrong size",
        )
        ends_fit = self.bounds[0] == 0 and self.bounds[-1] == reduced_dim
        in_order = (self.bounds[1:] >= self.bounds[:-1]).all()
        require(ends_fit and in_order, "the code bounds are out of order")


@dataclass(eq=False)
class Router(Part):
    """Tables over the projected query. `centres` gives |centre|^2 - 2 centre . query for each
    bucket, or under inner product minus the product; `costs` and `group_costs` are the router's
    two levels; `sizes` is the price of scanning each bucket, in rows.
    """

    centres: np.ndarray
    costs: np.ndarray
    group_costs: np.ndarray
    sizes: np.ndarray
    error: float
    """How far a coded cost may be off, per unit of scale."""
    by_distance: bool = False
    """Whether it follows from the buckets' centres, spreads and sizes, and was not trained."""

    def check(self, reduced_dim: int) -> None:
        size = tables.row_bytes(reduced_dim)
        require_array(self.sizes, "bucket sizes", np.float32, None)
        require_array(self.centres, "centres", np.int8, len(self.sizes), size)
        require_array(self.costs, "router weights", np.int8, len(self.sizes), size)
        require_array(self.group_costs, "group weights", np.int8, None, size)


@dataclass(frozen=True, eq=False)
class Model:
    """`groups` lists the buckets of each group, with codes of their router weights."""

    projection: Projection
    codebook: Codebook
    router: Router
    groups: Buckets

    @property
    def buckets(self) -> int:
        return len(self.router.sizes)

    @property
    def entry_codebook(self) -> Codebook | None:
        """Of the buckets' entries. Rows of bits have no codes; only the router's weights do."""
        return None if self.projection.metric.is_packed else self.codebook

    @property
    def centres(self) -> np.ndarray:
        return self.centres_of(slice(None))

    def centres_of(self, buckets: slice | np.ndarray) -> np.ndarray:
        table = self.router.centres[buckets]
        return (
            table[:, : self.projection.reduced_dim]
            * (self.centre_scale * tables.steps(table))[:, None]
        )

    @property
    def centre_scale(self) -> float:
        """What turns the weights of `router.centres` into the centres."""
        return -1 / self.projection.metric.product_weight

    @cached_property
    def group_of(self) -> np.ndarray:
        """Each bucket's group."""
        groups, members = self.groups.entries()
        group_of = np.zeros(self.buckets, np.int64)
        group_of[members.clip(0, self.buckets - 1)] = groups
        return group_of

    def by_count(self, probes: int) -> Plan:
        """A plan for a query's likeliest few buckets, as the build asks for them."""
        return Plan(probes=probes, groups=12 + int(len(self.groups.spans) ** 0.7))

    @cached_property
    def record(self) -> np.ndarray:
        projection, codebook, router = self.projection, self.codebook, self.router
        metric = projection.metric
        has_radii = metric.is_distance and self.entry_codebook is not None  # codes carry them
        return make_record(
            ModelView,
            reduced_dim=projection.reduced_dim,
            scale=projection.scale,
            mean=projection.mean,
            shortest=projection.shortest,
            origin=projection.origin if projection.shortest else None,
            projection=projection.directions,
            projection_bytes=projection.directions.shape[1],
            subquantizers=codebook.subquantizers,
            bounds=codebook.bounds,
            codewords=codebook.codewords,
            code_error=codebook.error,
            radius_per_scale=codebook.gain / metric.product_weight * has_radii,
            row_bytes=router.costs.shape[1],
            buckets=self.buckets,
            centres=router.centres,
            router=router.costs,
            router_error=router.error,
            sizes=router.sizes,
            groups=len(router.group_costs),
            group_router=router.group_costs,
            spans=self.groups.spans,
            members=self.groups.members,
            blocks=self.groups.blocks,
        )

    def check(self, dim: int, metric: Metric) -> None:
        self.projection.check(dim, metric)
        self.codebook.check(self.projection.reduced_dim)
        self.router.check(self.projection.reduced_dim)
        groups = len(self.router.group_costs)
        require(self.groups.blocks is not None, "the router has no codes")
        require(0 < groups <= self.buckets, "the router has the wrong number of groups")
        self.groups.check(groups, self.codebook.subquantizers)
