"""Writing search results: a table to read, CSV, JSON Lines or .npz."""

import contextlib
import csv
import io
import json
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from hashindex.results import Neighbours

Results = Neighbours | Sequence[Neighbours]  # a batch of one width, or a list of any widths


def _each(results: Results) -> Iterator[tuple[list[Any], list[float]]]:
    for ids, distances in (
        zip(*results, strict=True) if isinstance(results, Neighbours) else results
    ):
        # By way of text, so that a float32 does not grow digits that it never had.
        yield ids.tolist(), list(map(float, distances.astype(str)))


def _lines(results: Results) -> Iterator[tuple[int, int, Any, float]]:
    for query, pair in enumerate(_each(results)):
        for rank, (name, distance) in enumerate(zip(*pair, strict=True), 1):
            yield query, rank, name, distance


def write_table(results: Results, out: IO[str]) -> None:
    out.write(f"{'query':>7} {'rank':>5} {'distance':>12}  id\n")
    for query, rank, name, distance in _lines(results):
        shown = name if str(name).isprintable() else repr(name)
        out.write(f"{query:>7} {rank:>5} {distance:>12.6g}  {shown}\n")


def write_csv(results: Results, out: IO[str]) -> None:
    """Text is quoted, and gets a leading apostrophe where a spreadsheet would run it."""
    out.write("query,rank,id,distance\n")
    writer = csv.writer(out, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    for query, rank, name, distance in _lines(results):
        risky = isinstance(name, str) and name.lstrip(" ").startswith(tuple("=+-@\t\r\n"))
        writer.writerow([query, rank, "'" + name if risky else name, distance])


def write_jsonl(results: Results, out: IO[str]) -> None:
    for query, (ids, distances) in enumerate(_each(results)):
        out.write(json.dumps({"query": query, "ids": ids, "distances": distances}) + "\n")


def write_npz(results: Results, out: IO[bytes]) -> None:
    """Results of differing widths are joined end to end, and `starts` says where each begins."""
    arrays = results._asdict() if isinstance(results, Neighbours) else {}
    if not arrays:
        columns = [np.concatenate(column) for column in zip(*results, strict=True)] or [
            np.empty(0)
        ] * 2
        arrays = dict(zip(Neighbours._fields, columns, strict=True))
        arrays["starts"] = np.cumsum([0, *(len(result[0]) for result in results)])
    if arrays["ids"].dtype == object:  # so that reading it takes no pickle
        arrays["ids"] = arrays["ids"].astype(str)
    np.savez(out, **arrays)


TEXT: dict[str, Callable[[Results, IO[str]], None]] = {
    "table": write_table,
    "csv": write_csv,
    "jsonl": write_jsonl,
}


@contextlib.contextmanager
def result_file(path: Path) -> Iterator[Callable[[Results], None]]:
    """A function that writes results to `path`. An old file there is replaced only on success."""
    kind = path.suffix.lower().lstrip(".")
    if kind not in ("npz", "csv", "jsonl"):
        raise ValueError(f"cannot write {path}: the name must end in .npz, .csv or .jsonl")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}")
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with open(partial, "wb") as file:
            if kind == "npz":
                yield lambda results: write_npz(results, file)
            else:
                with io.TextIOWrapper(file, "utf-8", "backslashreplace", "") as text:
                    yield lambda results: TEXT[kind](results, text)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
