"""The stages of a build, in order. Builds in memory, in bounded memory, on Dask and after growth
all run `build`, and differ in their `RowSource` and their `Recipe`.
"""

from copy import replace
from dataclasses import dataclass

import numpy as np

from hashindex.building.distance_router import refit_router
from hashindex.building.hashing import fit_hasher, fit_projection, needs_hasher
from hashindex.building.merge import assign_points
from hashindex.building.router import ModelTrainer
from hashindex.building.sizing import CodeSizing, RouterSizing, count_buckets
from hashindex.building.source import InMemory, RowSource
from hashindex.calibration import ground_truth, targets
from hashindex.calibration.ground_truth import Queries, Truths, as_truths
from hashindex.calibration.near_duplicates import exclude_near_duplicates
from hashindex.core.options import Options
from hashindex.core.part import Column
from hashindex.hashers import Hasher
from hashindex.state.snapshot import Snapshot

MIN_ROWS_TO_TRAIN = 5000  # below this, exact search is about as fast

CEILING_QUERIES = 500  # to measure the recall that rounding a small index leaves


@dataclass(frozen=True)
class Recipe:
    trains_router: bool
    """Whether the router and the replicas are learned from a neighbour graph. Otherwise the router
    goes by distance and rows are spilled as in SOAR, which takes a fifth of the time."""
    passes: int
    """Of Lloyd's iteration."""
    query_counts: dict[int, int]
    projection_values: int = 1 << 23
    """In the sample that the projection is fitted on."""
    growth: float = 1.0
    """Buckets are made for this many times the rows, and codes for its square."""


FULL = Recipe(True, 5, ground_truth.QUERY_COUNTS)
FAST = Recipe(False, 3, ground_truth.FAST_QUERY_COUNTS, (1 << 23) // 3, growth=1.4)
BOUNDED = Recipe(False, 4, ground_truth.QUERY_COUNTS)


def build(
    snapshot: Snapshot,
    source: RowSource,
    recipe: Recipe,
    scanner: str,
    options: Options,
    hasher: Hasher | None = None,
) -> Snapshot:
    """Index the source's rows. The snapshot gives the settings, and any hasher or queries to keep.
    A `hasher` that is given is fitted, or adopted if it is fitted already.
    """
    rng = np.random.default_rng([snapshot.settings.seed, source.count])
    held_out = rng.choice(
        source.count, min(ground_truth.MAX_HELD_OUT, source.count // 5), replace=False
    )
    snapshot = replace(_forget_training(snapshot), segments=(), held_out=Column(held_out))
    own = targets.choose_queries(snapshot) if snapshot.queries else None
    queries = Queries(
        *own or ground_truth.drop_repeats(source.take(held_out), held_out), recipe.query_counts
    )

    def find_truths() -> Truths:
        options.step("finding exact answers")
        return as_truths(queries, source.search_exactly(queries), source.count)

    truths = find_truths()
    trained = source.remember(lambda: _train(snapshot, source, truths, recipe, options, hasher))
    snapshot = replace(source.store(trained), trained_rows=source.count)
    if source.rounded:
        as_given, truths = truths, find_truths()
        snapshot = _lower_ceilings(snapshot, as_given, truths)
    truth = exclude_near_duplicates(truths, snapshot.settings.metric)[10]
    if snapshot.model and not recipe.trains_router:
        snapshot = replace(snapshot, model=refit_router(snapshot, truth))
    snapshot = targets.calibrate(snapshot, scanner, options, truths)
    _, cost = targets.measure_search(truth, snapshot, scanner, options.threads)
    return replace(snapshot, full_training_rows=source.count, full_training_cost=cost)


def _train(
    snapshot: Snapshot,
    source: RowSource,
    truths: Truths,
    recipe: Recipe,
    options: Options,
    hasher: Hasher | None,
) -> Snapshot:
    """Fit the hasher and the model. If the sample is every row, also fill the buckets."""
    options.step("projecting")
    rng = np.random.default_rng([snapshot.settings.seed, source.count, 1])
    projection = fit_projection(snapshot.settings, source, recipe.projection_values, rng)
    if hasher or needs_hasher(snapshot):
        snapshot = fit_hasher(snapshot, source, projection, hasher, options)
    if snapshot.settings.routing == "regions" and snapshot.hashing:
        return snapshot

    options.step("clustering")
    metric = snapshot.settings.metric
    sizing = (
        RouterSizing(projection)
        if metric.is_packed
        else CodeSizing.measure(projection, source.take, source.rerank_bytes, truths[max(truths)])
    )
    reduced_dim, subquantizers = sizing.choose_at_first(source.count)
    sample = source.sample(snapshot, truths[100], reduced_dim)
    buckets_wanted = count_buckets(recipe.growth * source.count / metric.bucket_scale)
    buckets_wanted = min(buckets_wanted, sample.max_buckets)
    trainer = ModelTrainer(sample, projection.truncate(reduced_dim), sizing, options, rng)
    trainer.cluster(buckets_wanted, subquantizers, recipe.passes)
    if recipe.trains_router:
        compact = snapshot.settings.storage == "int8"
        model, buckets = trainer.train_router(targets.list_training_queries(snapshot), compact)
    else:
        model = trainer.make_distance_model(recipe.growth**2)
        if not sample.is_whole:
            return replace(snapshot, model=model)
        buckets = assign_points(model, trainer.points, trainer.left_out, options.threads)
    return replace(snapshot, model=model, segments=(replace(sample.segment, buckets=buckets),))


def build_in_memory(
    snapshot: Snapshot,
    recipe: Recipe,
    scanner: str,
    options: Options,
    hasher: Hasher | None = None,
    previous_buckets: np.ndarray | None = None,
) -> Snapshot:
    """Index the snapshot's own rows, which must be one segment with none removed."""
    if not snapshot.segments:
        return _forget_training(snapshot)
    source = InMemory(snapshot, options.threads, previous_buckets)
    with options.limits(source.count):
        if source.count >= MIN_ROWS_TO_TRAIN:
            return build(snapshot, source, recipe, scanner, options, hasher)
        # A small index is searched exactly, so it needs only any hasher that was asked for.
        snapshot = _forget_training(snapshot)
        snapshot = add_hasher(snapshot, options, hasher) if hasher else snapshot
        snapshot = source.store(replace(snapshot, segments=()))
    if source.rounded:
        own = snapshot.make_rng().permutation(source.count)[:CEILING_QUERIES]
        asked = Queries(source.take(own), own, dict.fromkeys((1, 10, 100), CEILING_QUERIES))
        given = InMemory(replace(snapshot, segments=(source.segment,)), options.threads)
        both = (
            as_truths(asked, each.search_exactly(asked), source.count) for each in (given, source)
        )
        snapshot = _lower_ceilings(snapshot, *both)
    return snapshot


def add_hasher(snapshot: Snapshot, options: Options, hasher: Hasher | None = None) -> Snapshot:
    """Fit a hasher on the rows of a snapshot that has no region codes yet."""
    source = InMemory(snapshot, options.threads)
    projection = fit_projection(
        snapshot.settings, source, FULL.projection_values, snapshot.make_rng()
    )
    return fit_hasher(snapshot, source, projection, hasher, options)


def _forget_training(snapshot: Snapshot) -> Snapshot:
    snapshot = replace(snapshot, trained_rows=0, changes=0, changes_checked=0)
    return replace(snapshot, model=None, calibrations={}, held_out=None)


def _lower_ceilings(snapshot: Snapshot, given: Truths, rounded: Truths) -> Snapshot:
    """Note what share of the true neighbours exact search still finds among rounded rows."""
    found = [given[k].overlap(rounded[k]) if k in given else 1.0 for k in (1, 10, 100)]
    return replace(snapshot, ceilings=tuple(np.minimum(found, snapshot.ceilings).tolist()))


def require_reachable(snapshot: Snapshot) -> None:
    settings = snapshot.settings
    if settings.recall > snapshot.ceiling(10):
        raise ValueError(
            f"{settings.storage} storage finds only {snapshot.ceiling(10):.4f} of these vectors' "
            f"ten nearest, below the recall of {settings.recall}; lower it, or use float32"
        )
