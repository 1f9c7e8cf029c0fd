"""python -m benchmarks.interfaces: threads, storage sizes and small indexes."""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import click
import faiss
import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.sets import SETS, default_index, load, recall_of, seconds
from hashindex import Index
from hashindex.bench.data import Dataset, unit
from hashindex.bench.report import table


@click.group(chain=True)
def main() -> None:
    """Run any of the parts."""


def one_by_one(search, queries) -> None:
    for query in queries:
        search(query, 10)


@main.command()
def threads() -> None:
    """Two threads against one."""
    lines = []
    for name in SETS:
        data = load(name)
        index, queries = Index.open(default_index(data)), np.tile(data.queries, (5, 1))
        with ThreadPoolExecutor(2) as pool:
            halves = np.array_split(queries, 2)

            def both(call, pool=pool, halves=halves):
                return lambda: list(pool.map(call, halves))

            batch, single = partial(index.search, threads=1), partial(one_by_one, index.search)
            one, two, callers, singles, single_callers = seconds(
                partial(batch, queries),
                partial(index.search, queries, threads=2),
                both(batch),
                partial(single, queries),
                both(single),
                rounds=7,
            )
        lines.append(
            [name, *(f"{x:.2f}" for x in (one / two, one / callers, singles / single_callers))]
        )
    click.echo(
        table(["set", "threads=2", "two callers, batches", "two callers, single queries"], lines)
    )


@main.command()
@click.option("--set", "name", default="wordnet")
@click.option("--memory", default="1GB", help="Of the bounded build.")
def builds(name: str, memory: str) -> None:
    """A build's seconds, and its index's microseconds a query at a true recall of 0.95."""
    data, lines = load(name), []
    Index.build(data.rows[:6000])  # imports torch
    ways = {"one thread": {}, "two threads": {"threads": 2}, "bounded": {"memory": memory}}
    for way, settings in ways.items():
        with tempfile.TemporaryDirectory() as folder:
            start, path = time.perf_counter(), Path(folder) / "index.hix"
            Index.build(data.rows, data.metric, path=path, **{"threads": 1} | settings)
            took, index = time.perf_counter() - start, Index.open(path, preload=True)
            asked = 0.8, 0.87, 0.92, 0.95, 0.97
            recalls = [recall_of(index, data, recall=r) for r in asked]
            search = partial(index.search, data.queries, threads=1)
            times = np.array(seconds(*(partial(search, recall=r) for r in asked)))
            each = 1e6 * np.interp(0.95, recalls, times) / len(data.queries)
        lines.append([way, f"{took:.0f}", f"{each:.1f}"])
    click.echo(table(["build", "seconds", "query, us"], lines))


@main.command()
@click.option("--set", "names", multiple=True, default=["fashion", "wordnet", "words", "sift"])
def storage(names: tuple[str, ...]) -> None:
    """Size on disk with int8 storage, against the float32 vectors."""
    lines = []
    for name in names:
        data = load(name)
        with tempfile.TemporaryDirectory() as folder:
            index = Index.build(data.rows, data.metric, storage="int8", path=folder)
            size = sum(file.stat().st_size for file in Path(folder).iterdir())
        figures = size / data.rows.nbytes, index.info()["ceiling"], recall_of(index, data)
        lines.append([name, *(f"{x:.3f}" for x in figures)])
    click.echo(table(["set", "size", "ceiling", "recall delivered for 0.95"], lines))


@main.command()
def small() -> None:
    """Small indexes, at the default recall, beside FAISS's flat scan."""
    lines = []
    for name in ("fashion", "wordnet", "sift"):
        whole = load(name)
        for count in (1000, 20_000):
            data = Dataset(name, whole.rows[:count], whole.queries[:1000], whole.metric)
            index, flat = Index.build(data.rows, data.metric), faiss.IndexFlatL2(data.rows.shape[1])
            rows, queries = (
                unit(x) if data.metric == "cosine" else x for x in (data.rows, data.queries)
            )
            flat.add(rows)
            with threadpool_limits(1):
                times = seconds(
                    partial(index.search, queries, 10, threads=1),
                    partial(flat.search, queries, 10),
                    partial(one_by_one, index.search, queries),
                    partial(one_by_one, flat.search, queries[:, None]),
                    rounds=3,
                )
            micros = (f"{1e6 * time / len(queries):,.1f}" for time in times)
            lines.append([name, f"{count:,}", f"{recall_of(index, data):.3f}", *micros])
    click.echo(table(["set", "rows", "recall", "batch, us", "FAISS", "single, us", "FAISS"], lines))


if __name__ == "__main__":
    main()
