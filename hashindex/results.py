"""What searches return."""

from typing import NamedTuple

import numpy as np


class Neighbours(NamedTuple):
    """Nearest first, shaped (queries, k), or (k,) for one bare query."""

    ids: np.ndarray
    distances: np.ndarray

    @property
    def scores(self) -> np.ndarray:
        """Similarities, larger being nearer: the cosine, the inner product, or minus l2."""
        return -self.distances


class CosineNeighbours(Neighbours):
    __slots__ = ()

    @property
    def scores(self) -> np.ndarray:
        return 1 - self.distances


class Evaluation(NamedTuple):
    """Means over the queries. Every copy of a row that is scanned counts."""

    recall: float
    rows_scanned: float
    rows_reranked: float
