"""hashindex query"""

import contextlib
import sys
from pathlib import Path
from typing import Any

import click

from .change import integer_ids
from .options import FILE, dataset_option, index_argument, scanner_option, threads_option

QUERIES_A_STEP = 20_000  # of the progress bar


@click.command()
@index_argument
@click.argument("queries", type=FILE)
@click.option("-k", type=int, help="Neighbours for each query.  [default: 10]")
@click.option("--radius", type=float, help="In place of -k: every row within this distance.")
@click.option("--recall", type=float, help="By default the build's. 1 is exact search.")
@click.option("--probes", type=int, help="Buckets to probe in each table, in place of --recall.")
@click.option("--allow", type=FILE, help="Return only these ids: .npy, or one a line.")
@click.option("-o", "--output", type=FILE, help="A .npz, .csv or .jsonl file for the results.")
@click.option(
    "--format",
    "layout",
    type=click.Choice(["table", "csv", "jsonl"]),
    help="For standard output. By default a table on a terminal, and CSV elsewhere.",
)
@dataset_option
@scanner_option
@threads_option
def query(
    path: Path,
    queries: Path,
    k: int | None,
    radius: float | None,
    allow: Path | None,
    output: Path | None,
    layout: str | None,
    dataset: str | None,
    scanner: str,
    **how: Any,
) -> None:
    """Find the nearest rows to each query in a .npy or HDF5 file."""
    if k is not None and radius is not None:
        raise click.UsageError("give -k or --radius, not both")
    if output and output.resolve() in {file.resolve() for file in (queries, allow) if file}:
        raise click.UsageError(f"{output} is an input, and would be overwritten")
    from hashindex import Index, inputs
    from hashindex.formats import read_column, read_vectors, writing

    index = Index.open(path, scanner=scanner)
    vectors = read_vectors(queries, dataset, ("test",)).vectors
    vectors = inputs.as_vectors(vectors, index.dim, "queries")
    if allow:
        how["allow"] = index.filter(read_column(allow, ("ids",), integer_ids(index)))
    with writing.result_file(output) if output else contextlib.nullcontext() as write:
        if radius is None:
            results = _search(index, vectors, 10 if k is None else k, how)
        else:
            results = index.within(vectors, radius, **how)
        if write:
            write(results)
        else:
            writing.TEXT[layout or ("table" if sys.stdout.isatty() else "csv")](results, sys.stdout)
            sys.stdout.flush()


def _search(index: Any, vectors: Any, k: int, how: dict[str, Any]) -> Any:
    if len(vectors) <= QUERIES_A_STEP:
        return index.search(vectors, k, **how)
    import numpy as np
    from tqdm import tqdm

    starts = range(0, len(vectors), QUERIES_A_STEP)
    bar = tqdm(starts, "searching", unit=" queries", unit_scale=QUERIES_A_STEP, disable=None)
    found = [index.search(vectors[start : start + QUERIES_A_STEP], k, **how) for start in bar]
    return type(found[0])(*map(np.concatenate, zip(*found, strict=True)))
