"""Queries with known answers, on which a search is marked."""

from dataclasses import dataclass

import numpy as np

from hashindex.scan.native import Admission, NativeScanner, Tally
from hashindex.scan.records import Plan

# How many queries each k is measured on. A larger k varies less from one query to the next.
QUERIES_AT = {1: 2000, 10: 2000, 100: 700, 1000: 80}
QUERIES = max(QUERIES_AT.values())


def hiding(own: np.ndarray | None) -> Admission:
    if own is None:
        return Admission()
    return Admission(None, np.ascontiguousarray(own, np.int64), np.arange(len(own) + 1), True)


@dataclass
class Paper:
    """Queries and their true k nearest. `own` names each query's own row, where it is one."""

    queries: np.ndarray
    own: np.ndarray | None
    rows: np.ndarray
    distances: np.ndarray

    @property
    def k(self) -> int:
        return self.rows.shape[1]

    def part(self, count: int, k: int) -> "Paper":
        own = None if self.own is None else self.own[:count]
        return Paper(self.queries[:count], own, self.rows[:count, :k], self.distances[:count, :k])

    def mark(
        self, scanner: NativeScanner, plan: Plan | None, threads: int
    ) -> tuple[np.ndarray, Tally]:
        """Each query's recall, a tie with the k-th counting as found, and the cost."""
        tally = Tally()
        _, found = scanner.search(
            self.queries, self.k, plan, hiding(self.own), threads=threads, tally=tally
        )
        return (found <= self.distances[:, -1:]).mean(axis=1), tally

    def overlap(self, scanner: NativeScanner, threads: int) -> float:
        """The share of the true rows that exact search over other stored values finds."""
        found, _ = scanner.search(self.queries, self.k, None, hiding(self.own), threads=threads)
        return float((found[:, :, None] == self.rows[:, None]).any(axis=2).mean())


def set_exam(
    scanner: NativeScanner,
    queries: np.ndarray,
    own: np.ndarray | None,
    threads: int,
    counts: dict[int, int] = QUERIES_AT,
) -> dict[int, Paper]:
    """A paper for each k in `counts` that the index has the rows for."""
    rows = sum(segment.size for segment in scanner.segments)
    papers: dict[int, Paper] = {}
    known = Paper(queries, own, np.empty((0, 1000), np.int64), np.empty((0, 1000), np.float32))
    for k, count in sorted(counts.items(), reverse=True):
        if 2 * k > rows:
            continue
        new = slice(len(known.rows), count)  # the others are answered for a larger k already
        admission = hiding(None if own is None else own[new])
        found = scanner.search(queries[new], k, None, admission, threads=threads)
        both = zip((known.rows, known.distances), found, strict=True)
        known = Paper(queries, own, *(np.concatenate([old[:, :k], more]) for old, more in both))
        papers[k] = known.part(count, k)
    return papers
