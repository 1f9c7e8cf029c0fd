"""python -m benchmarks.recall: the recall delivered for each recall asked, by kind of query."""

import copy
import functools
import itertools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import click
import numpy as np

from benchmarks.sets import SETS, default_index, load, recall_of, seconds
from datasets.recipes import read_definitions
from hashindex import Index, Neighbours
from hashindex.bench.report import table
from hashindex.core.metrics import METRICS
from hashindex.search.queries import find_kinds, measure_recalls

SCANNERS, ASKED, KS = ("native", "faiss"), (0.9, 0.95, 0.99), (1, 10, 100)
HELD_OUT, QUERIES = 10_000, 300
ROWS, DIM, BULK_RANK = 12_000, 128, 10  # of the synthetic sets
SHARES, STAGES = (0.005, 0.03, 0.1), 4  # of a minority; and the points of its growth that count

type Draw = Callable[[int], np.ndarray]


@click.group()
def main() -> None:
    pass


@main.command()
@click.argument("sets", nargs=-1)
def mean(sets: tuple[str, ...]) -> None:
    """Over all of each set's held-out queries."""
    lines, asked = [], (0.8, *ASKED)
    for name in sets or SETS:
        data = load(name)
        for scanner in SCANNERS:
            index = Index.open(default_index(data), scanner=scanner)
            for tuned in (False, True) if data.sample is not None else (False,):
                if tuned:
                    index.tune(data.sample)
                cells = [
                    " ".join(f"{recall_of(index, data, k, recall=r):.3f}" for r in asked)
                    for k in KS
                ]
                lines.append([name + ", tuned" * tuned, scanner, *cells])
    click.echo(f"Each cell: the recall delivered when {', '.join(map(str, asked))} is asked\n")
    click.echo(table(["set", "scanner", *(f"k = {k}" for k in KS)], lines))


def with_each_scanner(index: Index) -> Iterator[tuple[str, Index]]:
    with tempfile.TemporaryDirectory() as folder:
        index.save(path := Path(folder) / "index.hix")
        for scanner in SCANNERS:
            yield scanner, Index.open(path, scanner=scanner)


def measure(index: Index, queries: np.ndarray) -> np.ndarray:
    """Recalls, by k, by the recall asked, and by query."""
    ids, distances = index.search(queries, max(KS), recall=1.0)
    truths = {k: Neighbours(ids[:, :k], distances[:, :k]) for k in KS}
    return np.array(
        [
            [measure_recalls(index.search(queries, k, recall=r), truths[k]) for r in ASKED]
            for k in KS
        ]
    )


def judge(*groups: np.ndarray) -> list[str]:
    """For each k, the worst group's recall for each recall asked. A star marks one that is short by
    more than 0.02 (0.01 for 0.99) and two standard errors.
    """
    cells = []
    for by_asked in zip(*groups, strict=True):
        figures = []
        for asked, *each in zip(ASKED, *by_asked, strict=True):
            least = asked - (0.01 if asked >= 0.99 else 0.02)
            short = any(some.mean() + 2 * some.std() / len(some) ** 0.5 < least for some in each)
            figures.append(f"{min(some.mean() for some in each):.3f}" + "*" * short)
        cells.append(" ".join(figures))
    return cells


def time_against_tuned(index: Index, queries: np.ndarray, sample: np.ndarray) -> str:
    """At the default recall and k, as a multiple of the time that it takes after `tune`."""
    (tuned := copy.copy(index)).tune(sample)
    searches = (functools.partial(i.search, queries, threads=1) for i in (index, tuned))
    ours, best = seconds(*searches, rounds=3)
    return f"{ours / best:.1f}"


def show(headings: list[str], lines: list[list[str]], *more: str) -> None:
    click.echo(f"Each cell: the recall delivered when {', '.join(map(str, ASKED))} is asked\n")
    click.echo(table([*headings, "scanner", *(f"k = {k}" for k in KS), *more], lines))


@main.command()
@click.argument("sets", nargs=-1)
@click.option("--timed", is_flag=True, help="Also tune an index to each kind, which is slow.")
def kinds(sets: tuple[str, ...], timed: bool) -> None:
    """Held-out rows, the worst of their 25 kinds, and queries that are made from such rows."""
    lines, rng = [], np.random.default_rng(0)
    for name in sets or SETS:
        data = load(name)
        held, rows = np.split(rng.permutation(data.rows).astype(np.float32), [HELD_OUT])
        some, dim = held[rng.integers(HELD_OUT, size=(8, 3 * QUERIES))], held.shape[1]
        spread = held.std(axis=0)
        made = {
            "mean of 2": some[:2].mean(axis=0),
            "mean of 8": some.mean(axis=0),
            "a + b - c": some[0] + some[1] - some[2],
            "noise": some[0] + spread * rng.normal(size=some[0].shape),
            "offset": some[0] + spread * rng.normal(size=dim),
            "half zero": some[0] * (np.arange(dim) < dim // 2),
        }
        built = Index.build(rows, data.metric)
        labels = find_kinds(METRICS[data.metric].prepare(held))
        for scanner, index in with_each_scanner(built):
            recalls = measure(index, held)
            each = (recalls[..., labels == kind] for kind in np.unique(labels))
            lines.append([name, "all", scanner, *judge(recalls), ""])
            lines.append([name, "worst kind", scanner, *judge(*each), ""])
            for how, queries in made.items():
                queries, sample = np.split(queries, [QUERIES])
                ratio = time_against_tuned(index, queries, sample) if timed else ""
                lines.append([name, how, scanner, *judge(measure(index, queries)), ratio])
    show(["set", "queries"], lines, "time / tuned")


@main.command()
def users() -> None:
    """Under inner product, from a factorised matrix: WordNet's definitions stand for the users,
    and the words that they use for the items.
    """
    from sklearn.decomposition import TruncatedSVD
    from sklearn.feature_extraction.text import TfidfVectorizer

    uses = TfidfVectorizer(stop_words="english").fit_transform(
        s["text"] for s in read_definitions()
    )
    factors = TruncatedSVD(64, random_state=0)
    people = np.random.default_rng(0).permutation(factors.fit_transform(uses))
    queries, sample = np.split(people[: 10 * QUERIES], [5 * QUERIES])
    lines = [
        [scanner, *judge(measure(index, queries)), time_against_tuned(index, queries, sample)]
        for scanner, index in with_each_scanner(Index.build(factors.components_.T, "ip"))
    ]
    show([], lines, "time / tuned")


@main.command()
@click.argument("sets", nargs=-1)
def itself(sets: tuple[str, ...]) -> None:
    """The share of stored rows that find themselves, or an identical row, first."""
    lines = []
    for data in map(load, sets or ("fashion", "wordnet", "words", "sift")):
        for scanner in SCANNERS:
            found = Index.open(default_index(data), scanner=scanner).search(data.rows, 1)
            share = (found.ids[:, 0] == np.arange(len(data.rows))) | (found.distances[:, 0] < 1e-6)
            lines.append([data.name, scanner, f"{share.mean():.5f}"])
    click.echo(table(["set", "scanner", "share"], lines))


def make_kind(rng: np.random.Generator, rank: int) -> Draw:
    centre, basis = rng.normal(size=DIM), rng.normal(size=(rank, DIM)) / rank**0.5
    return lambda n: centre + rng.normal(size=(n, rank)) @ basis + 0.05 * rng.normal(size=(n, DIM))


def list_minorities() -> Iterator[tuple[str, np.ndarray, dict[str, np.ndarray]]]:
    """A metric, the bulk of the rows, and rows of other kinds by name."""
    rng, most = np.random.default_rng(0), round(max(SHARES) * ROWS) + QUERIES
    bulk = make_kind(rng, BULK_RANK)(ROWS)
    yield "cosine", bulk, {f"rank {rank}": make_kind(rng, rank)(most) for rank in (4, 40)}
    bulk = load("wordnet").rows[:ROWS]
    yield "cosine", bulk, {"tokens in wordnet": load("tokens").rows[:most, : bulk.shape[1]]}
    bulk, few = load("fashion").rows[:ROWS], load("sift").rows[:most]
    yield "l2", bulk, {"sift in fashion": np.pad(few, ((0, 0), (0, bulk.shape[1] - few.shape[1])))}


@main.command()
def minority() -> None:
    """Queries about a few rows that are unlike the rest. Added, they count at their worst point."""
    lines = []
    for metric, rows, others in list_minorities():
        without = Index.build(rows, metric)
        for (name, other), share in itertools.product(others.items(), SHARES):
            queries, few = other[:QUERIES], other[QUERIES:][: round(share * ROWS)]
            grown, stages = copy.copy(without), []
            for part in np.array_split(few, STAGES):
                for start in range(0, len(part), 50):
                    grown.add(part[start : start + 50])
                stages.append(copy.copy(grown))
            both = {"built": [Index.build(np.vstack([rows, few]), metric)], "added": stages}
            for how, indexes in both.items():
                found = [{s: measure(i, queries) for s, i in with_each_scanner(x)} for x in indexes]
                for scanner in SCANNERS:
                    cells = judge(*(each[scanner] for each in found))
                    lines.append([name, f"{share:.1%}", how, scanner, *cells])
    show(["minority", "share", "rows"], lines)


if __name__ == "__main__":
    main()
