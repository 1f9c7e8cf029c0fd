"""The public sets of ann-benchmarks and VIBE, fetched by name."""

import os
import re
import shutil
import urllib.error
import urllib.request
from http import HTTPStatus
from pathlib import Path

import h5py
import platformdirs
from tqdm import tqdm

CACHE = platformdirs.user_cache_path("hashindex")
HOSTS = (
    "https://ann-benchmarks.com",
    "https://huggingface.co/datasets/vector-index-bench/vibe/resolve/main",
)
MIRROR_VARIABLE = "HASHINDEX_DATA_URL"
# Both projects end a name with its distance. Anything else is a mistyped file, not a download.
NAME = re.compile(r"[\w-]+-(euclidean|angular|dot|cosine|normalized|ip)")


def locate(data: str | Path, cache: Path) -> Path:
    """The file that `data` names: a path, a set in the cache folder, or a set to download."""
    if Path(data).exists():
        return Path(data)
    path = cache / f"{data}.hdf5"
    if path.exists():
        return path
    if not NAME.fullmatch(str(data)):
        raise FileNotFoundError(
            f"{data} is not a file, a set in {cache}, or the name of an ann-benchmarks or VIBE "
            "set of dense vectors, such as glove-100-angular"
        )
    mirror = os.environ.get(MIRROR_VARIABLE)
    failures = []
    for host in [mirror.rstrip("/")] if mirror else HOSTS:
        try:
            download(f"{host}/{path.name}", path)
        except OSError as error:
            missing = (
                isinstance(error, urllib.error.HTTPError) and error.code == HTTPStatus.NOT_FOUND
            )
            failures.append(f"{host}: {'no such set' if missing else error}")
        else:
            return path
    raise OSError(f"could not download {data} ({'; '.join(failures)})")


def download(url: str, path: Path) -> None:
    """Only a whole HDF5 file ever appears at `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}.partial")
    request = urllib.request.Request(url, headers={"User-Agent": "hashindex"})
    try:
        with urllib.request.urlopen(request, timeout=60) as response, partial.open("wb") as file:
            size = response.length
            with tqdm.wrapattr(response, "read", size, desc=path.name, disable=None) as source:
                shutil.copyfileobj(source, file)
        if size is not None and partial.stat().st_size != size:
            raise OSError(f"the transfer stopped at {partial.stat().st_size} of {size} bytes")
        if not h5py.is_hdf5(partial):
            raise OSError("the answer is not an HDF5 file")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
