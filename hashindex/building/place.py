"""Storing each row where the queries that want it will look."""

import numpy as np

from hashindex.scan.compiling import jit
from hashindex.threads import spread

MOST_COPIES = 5
PRICE = 2.0  # of a copy in a bucket of average traffic, in neighbours found
NEAR, FAR_WEIGHT = 10, 0.4  # neighbours past the nearest few count for less


@jit
def _reverse(graph: np.ndarray, starts: np.ndarray, edges: np.ndarray) -> None:
    """For each row, the positions in the graph at which it appears."""
    flat = graph.ravel()
    for row in flat:
        starts[row + 2] += row >= 0
    for row in range(2, len(starts)):
        starts[row] += starts[row - 1]
    for edge in range(len(flat)):
        if flat[edge] >= 0:
            edges[starts[flat[edge] + 1]] = edge
            starts[flat[edge] + 1] += 1


@jit
def _cover(
    rows: np.ndarray,
    starts: np.ndarray,
    edges: np.ndarray,
    worth: np.ndarray,
    probes: np.ndarray,
    prices: np.ndarray,
    stored: np.ndarray,
    gains: np.ndarray,
    waiting: np.ndarray,
) -> None:
    degree = len(worth)
    for row in rows:
        count = starts[row + 1] - starts[row]
        for i in range(count):
            waiting[i] = edges[starts[row] + i]
        for copy in range(stored.shape[1]):
            left, best, profit = 0, -1, 0.0
            for i in range(count):
                edge, served = waiting[i], False
                query = edge // degree
                for j in range(probes.shape[1]):
                    served |= probes[query, j] == stored[row, copy]
                if served or copy + 1 == stored.shape[1]:
                    continue
                waiting[left] = edge
                left += 1
                for j in range(probes.shape[1]):
                    bucket = probes[query, j]
                    if bucket < 0:
                        break
                    gains[bucket] += worth[edge - query * degree]
                    if gains[bucket] - prices[bucket] > profit:
                        best, profit = bucket, gains[bucket] - prices[bucket]
            count = left
            for i in range(count):
                query = waiting[i] // degree
                for j in range(probes.shape[1]):
                    if probes[query, j] < 0:
                        break
                    gains[probes[query, j]] = 0
            if best < 0:
                break
            stored[row, copy + 1] = best


def place(
    graph: np.ndarray, probes: np.ndarray, home: np.ndarray, buckets: int, threads: int
) -> np.ndarray:
    """Each row's buckets, home first and -1 last. Query i wants `graph[i]` and probes `probes[i]`.

    A row is copied to the bucket that reaches most of the queries still missing it, for as long
    as they outweigh all the others who would scan it there for nothing.
    """
    starts, edges = np.zeros(len(home) + 2, np.int64), np.empty(graph.size, np.int64)
    _reverse(graph, starts, edges)
    traffic = np.bincount(probes[probes >= 0], minlength=buckets) + 1.0
    prices = PRICE * len(graph) / len(home) * traffic / traffic[home].mean()
    worth = np.where(np.arange(graph.shape[1]) < NEAR, 1, FAR_WEIGHT)
    stored = np.full((len(home), MOST_COPIES), -1, np.int32)
    stored[:, 0] = home
    most_wanted = np.diff(starts).max()

    def cover(rows: np.ndarray) -> None:
        scratch = np.zeros(buckets), np.empty(most_wanted, np.int64)
        _cover(rows, starts, edges, worth, probes, prices, stored, *scratch)

    spread(cover, np.array_split(np.argsort(home), 1 + len(home) // 20_000), threads)
    return stored
