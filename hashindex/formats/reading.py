"""Reading vectors, ids and labels from files."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hashindex.metrics import METRIC_OF_DISTANCE


class Source(NamedTuple):
    vectors: np.ndarray
    ids: np.ndarray | None = None
    distance: str | None = None
    """The file's own name for its metric."""

    @property
    def metric(self) -> str | None:
        if self.distance is not None and self.distance not in METRIC_OF_DISTANCE:
            raise ValueError(
                f"the file asks for the distance {self.distance!r}, which is not supported; "
                "choose a metric yourself: l2, cosine or ip"
            )
        return self.distance and METRIC_OF_DISTANCE[self.distance]


def _read_npy(path: Path, dataset: str | None, usual: tuple[str, ...]) -> Source:
    return Source(np.lib.format.open_memmap(path, "r"))


def _read_hdf5(path: Path, dataset: str | None, usual: tuple[str, ...]) -> Source:
    import h5py

    with h5py.File(path) as file:
        names: list[str] = []
        file.visititems(lambda n, item: names.append(n) if isinstance(item, h5py.Dataset) else None)
        array = file[_choose(names, dataset and dataset.lstrip("/"), usual)]
        distance = file.attrs.get("distance")
        distance = distance.decode() if isinstance(distance, bytes) else distance
        text = h5py.check_string_dtype(array.dtype)
        return Source((array.asstr("utf-8") if text else array)[()], None, distance)


def _choose(names: list[str], dataset: str | None, usual: tuple[str, ...]) -> str:
    """The array that was named, or one with a usual name, or the only one."""
    for name in (dataset,) if dataset else (*usual, *names[: len(names) == 1]):
        if name in names:
            return name
    wanted = f"no dataset {dataset!r}" if dataset else "no obvious dataset, so name one"
    raise ValueError(f"it has {wanted}; it holds {', '.join(names) or 'none'}")


READERS: dict[str, Callable[[Path, str | None, tuple[str, ...]], Source]] = {
    ".npy": _read_npy,
    ".hdf5": _read_hdf5,
    ".h5": _read_hdf5,
}


def is_files(value: Any) -> bool:
    listed = value if isinstance(value, list | tuple) and value else [value]
    return all(isinstance(item, str | os.PathLike) for item in listed)


def _read(path: Path, dataset: str | None, usual: tuple[str, ...]) -> Source:
    if not path.exists():
        raise FileNotFoundError(f"there is no file {path}")
    if path.suffix.lower() not in READERS:
        raise ValueError(f"cannot read {path}: the known file types are {', '.join(READERS)}")
    try:
        return READERS[path.suffix.lower()](path, dataset, usual)
    except (ValueError, OSError, EOFError) as error:
        raise ValueError(f"cannot read {path}: {error}") from error


def read_vectors(
    paths: Any, dataset: str | None = None, usual: tuple[str, ...] = ("train",)
) -> Source:
    """Read one file, or several as one. Of a file's arrays, `dataset` is read, or else the first
    that has a `usual` name, or else the only one.
    """
    listed = paths if isinstance(paths, list | tuple) else [paths]
    sources = [_read(Path(path).expanduser(), dataset, usual) for path in listed]
    for path, source in zip(listed[1:], sources[1:], strict=True):
        if source.vectors.shape[1:] != sources[0].vectors.shape[1:]:
            shapes = f"{source.vectors.shape} against {sources[0].vectors.shape}"
            raise ValueError(f"{path} does not match {listed[0]} in shape: {shapes}")
    if len(distances := {source.distance for source in sources} - {None}) > 1:
        raise ValueError(f"the files disagree on the distance: {distances}")
    if len(sources) == 1:
        return sources[0]
    vectors = np.concatenate([source.vectors for source in sources])
    return Source(vectors, None, distances.pop() if distances else None)


def read_column(path: Any, usual: tuple[str, ...], integers: bool | None = None) -> np.ndarray:
    """Ids or labels: an array in a file, or text with one a line.

    Lines are integers if `integers` says so, or by default if each is one in its plainest
    spelling; so "007" stays text.
    """
    path = Path(path).expanduser()
    if path.suffix.lower() in READERS:
        return _read(path, None, usual).vectors
    try:
        lines = path.read_text("utf-8-sig").rstrip("\n").split("\n")
    except UnicodeDecodeError as error:
        raise ValueError(f"cannot read {path}: it is not UTF-8 text; save it as UTF-8") from error
    return parse_column([] if lines == [""] else lines, integers)


def parse_column(texts: list[str], integers: bool | None) -> np.ndarray:
    if integers is None:
        integers = all(re.fullmatch(r"0|-?[1-9][0-9]{0,18}", text) for text in texts)
    if not integers:
        return np.array(texts, object)
    for text in texts:
        if not re.fullmatch(r"\s*-?[0-9]+\s*", text):
            raise ValueError(f"whole numbers were expected; found {text!r}")
    return np.array(list(map(int, texts)), object)
