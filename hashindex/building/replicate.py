"""Replicated assignment: storing each row where the queries that want it will look."""

import numpy as np

from hashindex.core.constants import MAX_REPLICAS
from hashindex.core.threads import spread
from hashindex.core.vectors import chunks
from hashindex.kernels.graph import choose_replicas, list_in_edges

PRICE = 0.07  # of a replica in a bucket of average traffic, as a share of one query's neighbours
CERTAIN = 255  # a chance is a byte
NEAR = 10  # the neighbour of this rank counts half as much as the nearest


def predict_probes(
    routes: np.ndarray, thresholds: np.ndarray, low: float, high: float
) -> tuple[np.ndarray, np.ndarray]:
    """Each query's buckets, and the chance that it probes each, if its threshold may lie anywhere
    between these two. A hard edge would fit replicas to these very queries.
    """
    probes = np.full((len(routes), routes.shape[1] + 1), -1, np.int32)
    chances = np.zeros(probes.shape, np.uint8)
    for run in chunks(*routes.shape):
        some = ((high - thresholds[run].astype(np.float32)) / max(high - low, 1e-6)).clip(0, 1)
        some[:, 0] = routes[run, 0] >= 0
        probes[run, :-1] = np.where(some > 0, routes[run], -1)
        chances[run, :-1] = np.rint(CERTAIN * some)
    return probes, chances


def replicate(
    graph: np.ndarray,
    probes: np.ndarray,
    chances: np.ndarray,
    primary: np.ndarray,
    buckets: int,
    price: float,
    threads: int,
) -> np.ndarray:
    """Each row's buckets, primary first and -1 last. Query i wants `graph[i]`, and probes each of
    `probes[i]` with one of `chances[i]`: these fall, and end in a -1 with no chance.

    A row is added to the bucket that reaches most of the queries still missing it, for as long
    as they outweigh all the others who would scan it there for nothing.
    """
    starts, edges = np.zeros(len(primary) + 2, np.int64), np.empty(graph.size, np.int64)
    list_in_edges(graph.ravel(), starts, edges)
    traffic = np.bincount(probes[probes >= 0], chances[probes >= 0], buckets) + CERTAIN
    prices = PRICE * price * len(graph) / len(primary) * traffic / traffic[primary].mean()
    worth = 1 / (1 + np.arange(graph.shape[1]) / NEAR)
    worth /= worth.sum() * CERTAIN
    stored = np.full((len(primary), MAX_REPLICAS), -1, np.int32)
    stored[:, 0] = primary
    most_wanted = np.diff(starts).max()

    def cover(rows: np.ndarray) -> None:
        scratch = (
            np.zeros(buckets),
            np.empty(buckets + 1, np.int32),
            np.empty((most_wanted, 3), np.int32),
        )
        choose_replicas(rows, starts, edges, worth, probes, chances, prices, stored, *scratch)

    spread(cover, np.array_split(np.argsort(primary), 1 + len(primary) // 20_000), threads)
    return stored
