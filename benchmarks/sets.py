"""What the benchmark scripts share: the sets, their default indexes, and a stopwatch."""

import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hashindex import Index
from hashindex.bench.builds import INDEX, Build
from hashindex.bench.data import Dataset, load_dataset
from hashindex.bench.download import CACHE, locate
from hashindex.bench.own_contenders import HashIndex
from hashindex.bench.truth import Truth

SETS = (
    *("fashion", "wordnet", "wordnet-usage", "sentences", "words", "words-ip"),
    *("sift", "tokens", "tokens-wide"),
)


@functools.lru_cache(4)
def truth(data: Dataset, k: int) -> Truth:
    """Stricter than ann-benchmarks: only a true tie with the k-th counts."""
    return Truth(data, k, tie=1e-7)


def load(name: str) -> Dataset:
    return load_dataset(locate(name, CACHE))


def built(data: Dataset, contender: Any = None) -> Build:
    """From the cache that `benchmarks.compare` keeps; by default, our default build."""
    build = Build(contender or HashIndex(), data, CACHE)
    if not build.exists():
        build.make()
    return build


def default_index(data: Dataset) -> Path:
    return built(data).folder / INDEX


def recall_of(index: Index, data: Dataset, k: int = 10, **how: Any) -> float:
    return truth(data, k).recall(index.search(data.queries, k, **how).ids)


def seconds(
    *calls: Callable[[], Any], rounds: int = 5, clock: Callable[[], float] = time.perf_counter
) -> list[float]:
    """The best time of each call, taken in turns."""
    best = [float("inf")] * len(calls)
    for _ in range(rounds):
        for i, call in enumerate(calls):
            start = clock()
            call()
            best[i] = min(best[i], clock() - start)
    return best
