"""From the arguments of `Index.build` to a first snapshot."""

import dataclasses
from typing import Any

import numpy as np

from hashindex import changes, inputs
from hashindex.building import pipeline
from hashindex.building.options import Options, progress_bar
from hashindex.formats import is_files, read_vectors
from hashindex.hashers import Hasher, checks
from hashindex.hashing import as_hasher
from hashindex.ids import as_ids
from hashindex.segment import Column
from hashindex.snapshot import Settings, Snapshot
from hashindex.storage.memory import own_copy

MOST_QUERIES = 200_000  # of the user's sample are kept


def build(
    vectors: Any,
    metric: str | None,
    ids: Any,
    hasher: str | Hasher,
    routing: str | None,
    labels: Any,
    queries: Any,
    chosen: dict[str, Any],
    scanner: str,
    options: Options,
    progress: bool | None,
) -> Snapshot:
    if is_files(vectors):
        source = read_vectors(vectors)
        vectors, metric = source.vectors, metric or source.metric
        ids = source.ids if ids is None else ids
    default = hasher == "hnn" and labels is None and routing is None
    hasher = as_hasher(hasher)
    if routing is None:
        routing = "regions" if labels is not None or hasher.tables > 1 else hasher.default_routing
    settings = Settings(
        dim=1,
        metric="l2" if metric is None else metric,
        routing=routing,
        hasher=hasher.name,
        hasher_settings=_settings_of(hasher),
        **chosen,
    )
    if options.device not in ("auto", "cpu"):
        from hashindex.training.device import pick_device

        pick_device(options.device)
    vectors = inputs.as_vectors(vectors, None)
    snapshot = Snapshot(dataclasses.replace(settings, dim=vectors.shape[1]))
    if queries is not None:
        snapshot = snapshot.but(queries=as_sample(queries, snapshot.settings))
    ids = changes.next_ids(snapshot, len(vectors)) if ids is None else as_ids(ids)
    snapshot = changes.added(snapshot, vectors, ids, _as_labels(labels, len(vectors)))
    # A small index needs no hasher, but one that was asked for by name is made ready.
    needed = snapshot.size >= (pipeline.FEWEST_TO_LEARN if default else 2)
    if not needed and settings.hasher_settings is None:
        raise ValueError("a hasher with a module of your own needs at least 2 rows to learn from")
    with progress_bar(progress) as step, options.limits(snapshot.size):
        options = dataclasses.replace(options, step=step)
        snapshot = pipeline.learn(snapshot, scanner, options, hasher if needed else None)
    if settings.recall > snapshot.ceiling(10):
        raise ValueError(
            f"{settings.storage} storage finds only {snapshot.ceiling(10):.4f} of these vectors' "
            f"ten nearest, below the recall of {settings.recall}; lower it, or use float32"
        )
    return snapshot


def _settings_of(hasher: Hasher) -> dict[str, Any] | None:
    if not dataclasses.is_dataclass(hasher):
        return None
    settings = checks.settings_of(hasher)
    complete = all(field.name in settings for field in dataclasses.fields(hasher) if field.init)
    return settings if complete else None


def _as_labels(labels: Any, rows: int) -> np.ndarray | None:
    if labels is None:
        return None
    labels = np.asarray(labels.detach().cpu() if hasattr(labels, "detach") else labels)
    if labels.dtype.kind in "OUST" and labels.ndim == 1:  # class names
        missing = np.array(
            [label in (None, -1, "", "-1") or label != label for label in labels], bool
        )
        labels = np.where(missing, -1, np.unique(labels.astype(str), return_inverse=True)[1])
    return checks.as_labels(labels, rows)


def as_sample(queries: Any, settings: Settings) -> Column:
    """The user's queries, shuffled so that any leading part is a fair sample."""
    if is_files(queries):
        queries = read_vectors(queries, usual=("learn", "test")).vectors
    queries = inputs.as_vectors(queries, settings.dim, "queries")
    if len(queries) < pipeline.FEWEST_QUERIES:
        fewest = pipeline.FEWEST_QUERIES
        raise ValueError(f"a sample needs at least {fewest} queries; found {len(queries)}")
    order = np.random.default_rng(settings.seed).permutation(len(queries))
    return Column(own_copy(queries[order[:MOST_QUERIES]]))


def with_hasher(snapshot: Snapshot, options: Options) -> Snapshot:
    if snapshot.hashing:
        return snapshot
    if snapshot.size < 2:
        raise ValueError("region codes need a hasher, and that needs at least 2 rows to learn from")
    with options.limits(snapshot.size):
        return pipeline.fit_hasher(snapshot, pipeline.fit_space(snapshot), None, options)
