"""An index on disk: immutable files, and a manifest whose replacement commits a change."""

import contextlib
import json
import math
import os
import re
import secrets
import tokenize
import zlib
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from hashindex.core.errors import (
    ConflictError,
    DamagedIndexError,
    NewerFormatError,
    NotAnIndexError,
    StorageError,
)
from hashindex.core.memory import available, own_copy
from hashindex.core.part import Part, require
from hashindex.state.fitted_hasher import FittedHasher
from hashindex.state.snapshot import Snapshot
from hashindex.storage import schema
from hashindex.storage.arrays import (
    ARROW,
    has_size_for,
    name_file,
    read_array,
    write_array,
    write_file,
)

MANIFEST, LOCK, BUILDING = "hashindex.json", "hashindex.lock", "hashindex.building"
SURELY_FITS = 1 << 28  # bytes
OUR_FILE = re.compile(r"[0-9a-f]{16}-[\w.-]+\.(npy|arrow|tmp)")
# What a parser or a check may raise on meeting a file that is not as it was written.
DAMAGE = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, AssertionError)
DAMAGE_IN_HEADER = (SyntaxError, tokenize.TokenError, RecursionError)


def _checksum(manifest: dict[str, Any]) -> int:
    rest = {key: value for key, value in manifest.items() if key != "crc32"}
    return zlib.crc32(json.dumps(rest, sort_keys=True).encode())


def absolute(path: str | os.PathLike[str]) -> Path:
    """With any symbolic links left as they are."""
    if not os.fspath(path):
        raise ValueError("the path is empty")
    return Path(path).expanduser().absolute()


def resolved(path: str | os.PathLike[str]) -> Path:
    return absolute(path).resolve()


def _is_index(path: Path) -> bool:
    return (path / MANIFEST).is_file() or (path / LOCK).is_file()


def read_manifest(path: Path) -> dict[str, Any]:
    if not path.exists():
        raise FileNotFoundError(f"there is no index at {path}: the path does not exist")
    if not _is_index(path):
        raise NotAnIndexError(f"{path} is not an index: an index is a folder with a {MANIFEST}")
    if (path / BUILDING).is_dir() and not (path / MANIFEST).exists():
        raise NotAnIndexError(f"{path} is not an index yet: its build has not finished")
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
        if manifest["version"] > schema.VERSION:
            raise NewerFormatError(
                f"{path} has format version {manifest['version']}, and this release reads up to "
                f"{schema.VERSION}; upgrade hashindex"
            )
        require(manifest["crc32"] == _checksum(manifest), "it fails its checksum")
    except (FileNotFoundError, RecursionError, *DAMAGE) as error:
        raise DamagedIndexError(f"{path} is damaged: {MANIFEST} is unreadable: {error}") from error
    return dict(manifest)


def read(
    path: Path,
    preload: bool = False,
    verify: bool = False,
    whole: bool = False,
    previous: Snapshot | None = None,
) -> tuple[Snapshot, str]:
    """The newest snapshot, and its commit id. With `whole`, its vectors are to be read from end to
    end. Parts that it shares with the `previous` one are not read again.
    """
    manifest, loaded = (
        read_manifest(path),
        {part.name: part for part in schema.list_parts(previous)},
    )
    while True:
        try:
            return _load(path, manifest, loaded, preload, verify, whole), manifest["stamp"]
        except FileNotFoundError as error:
            newer = read_manifest(path)  # a writer may have just cleared the old files away
            if newer == manifest:
                name = Path(error.filename).name
                raise DamagedIndexError(f"{path} is damaged: {name} is missing") from error
            manifest = newer
        except (*DAMAGE, *DAMAGE_IN_HEADER) as error:
            raise DamagedIndexError(f"{path} is damaged: {error}") from error


def _load(
    path: Path,
    manifest: dict[str, Any],
    loaded: dict[str, Part],
    preload: bool,
    verify: bool,
    whole: bool,
) -> Snapshot:
    """Adds to the parts that are `loaded`, so that each try gains on a busy writer."""
    listed = (each for part in manifest["parts"].values() for each in part["arrays"].items())
    entries = (entry for key, entry in listed if not key.endswith(ARROW))  # what searches scan
    size = sum(math.prod(entry["shape"]) * np.dtype(entry["dtype"]).itemsize for entry in entries)
    # Reading ahead fills the cache quickly, but only wastes the disk's time if it cannot be kept.
    on_disk = not (preload or verify or whole) and size > SURELY_FITS and size > available()

    def array(file: str, entry: dict[str, Any], copied: bool) -> np.ndarray:
        require(OUR_FILE.fullmatch(file), f"{file!r} is not a file of an index")
        try:
            scattered = on_disk and file.endswith(("-vectors.npy", "-sketch.npy"))
            found = read_array(path / file, entry, verify or copied, scattered)
        except (*DAMAGE, *DAMAGE_IN_HEADER) as error:
            raise ValueError(error if file in str(error) else f"{file}: {error}") from error
        return own_copy(found) if preload and not found.flags.writeable else found

    def load(kind: type[Part], name: str) -> Part:
        entry, part = manifest["parts"][name], loaded.get(name)
        if not (isinstance(part, kind) and all(file.is_in(path) for file in part.list_files())):
            copied = preload or kind is FittedHasher  # a hasher may convert its arrays
            entries = entry["arrays"].items()
            arrays = {key: array(name_file(name, key), of, copied) for key, of in entries}
            loaded[name] = schema.decode_part(kind, entry["settings"], arrays)
        return loaded[name]

    snapshot = schema.decode_tree(manifest["index"], load)
    snapshot.check()
    return snapshot


def new_commit_id() -> str:
    return secrets.token_hex(8)


def check_target(path: Path) -> None:
    """Refuse a path that saving must not, or could not, write to."""
    # In this order, since another process may be making an index here: its first file is the lock.
    if path.exists() and (not path.is_dir() or any(path.iterdir())) and not _is_index(path):
        raise NotAnIndexError(f"{path} exists and is not an index, so it will not be replaced")
    nearest = next(folder for folder in (path, *path.parents) if folder.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise StorageError(f"cannot save to {path}: {nearest} is not a folder that can be written")


def claim(path: Path) -> None:
    """Make the folder ours, whatever stops the save or the build that follows."""
    check_target(path)
    if not _is_index(path):
        path.mkdir(parents=True, exist_ok=True)
        (path / LOCK).touch()
        _sync_folder(path.parent)


@contextlib.contextmanager
def lock(folder: Path, blocking: bool = True) -> Iterator[None]:
    """Keep other writers out. The system lets go of the lock if this process dies."""
    from filelock import FileLock, Timeout

    try:
        held = FileLock(folder / LOCK, blocking=blocking, fallback_to_soft=False).acquire()
    except Timeout as error:  # only a bounded build does not wait
        raise ConflictError(f"another build is writing to {folder.parent}") from error
    except OSError as error:
        raise StorageError(
            f"cannot lock {folder / LOCK}: {error}. Saving needs the right to write that file, "
            "and a file system that supports flock"
        ) from error
    with held:
        yield


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[dict[str, Any]]:
    """Hold the folder's lock. Gives the manifest that is there, or {} if none can be read."""
    claim(path)
    with lock(path):
        old: dict[str, Any] = {}
        with contextlib.suppress(DamagedIndexError, NotAnIndexError):  # saving is how to mend it
            old = read_manifest(path)
        yield old


def write(
    path: Path, snapshot: Snapshot, commit_id: str, link_sources: Iterable[Path] = ()
) -> None:
    """Save in place of any index that is there.

    Parts that are in one of the `link_sources`, which are indexes too, are linked, not copied.
    """
    with _writing(path) as old:
        _commit(path, snapshot, commit_id, old, link_sources=link_sources)


def update(path: Path, snapshot: Snapshot, commit_id: str, ours: Collection[str]) -> None:
    """Save over a save that bears one of the commit ids that are `ours`."""
    with _writing(path) as old:
        if old and old["stamp"] not in ours:
            raise ConflictError(
                f"{path} has been saved by someone else since it was opened; "
                "call refresh() to join their changes with yours, then try again"
            )
        _commit(path, snapshot, commit_id, old, trusted=True)


def write_new(path: Path, snapshot: Snapshot, commit_id: str, ours: Collection[str] = ()) -> bool:
    """Save unless another index is there, even a damaged one. Returns whether it has saved."""
    with _writing(path) as old:
        if (path / MANIFEST).exists() and old.get("stamp") not in ours:
            return False
        _commit(path, snapshot, commit_id, old)
        return True


def create(path: Path, snapshot: Snapshot) -> None:
    """Save unless there is any trace of an index: even arrays that have lost their manifest, or
    an unfinished build, may be someone's only copy.
    """
    if not (path / MANIFEST).exists():  # an index that is there may well be read-only
        with _writing(path):
            names = os.listdir(path)
            arrays = any(OUR_FILE.fullmatch(name) and not name.endswith(".tmp") for name in names)
            if not (arrays or MANIFEST in names or BUILDING in names):
                _commit(path, snapshot, new_commit_id(), {})


def _commit(
    path: Path,
    snapshot: Snapshot,
    commit_id: str,
    old: dict[str, Any],
    trusted: bool = False,
    link_sources: Iterable[Path] = (),
) -> None:
    """Save durably and atomically. Files of the `old` save are kept if they hold the right parts.
    Unless it is `trusted` they are read to make sure, so that restoring a backup mends damage.
    """
    kept, parts = old.get("parts", {}), dict[str, Any]()
    wanted = {part.name: part for part in schema.list_parts(snapshot)}
    try:
        linked = _link(path, wanted.keys() - kept.keys(), link_sources)
        for name, part in wanted.items():
            if name in linked:
                part.verify()
                parts[name] = linked[name]
            elif name in kept and _is_there(path, part, kept[name], trusted):
                parts[name] = kept[name]
            else:
                parts[name] = _write_part(path, part, commit_id)
        manifest = {
            "version": schema.VERSION,
            "stamp": commit_id,
            "index": schema.encode_tree(snapshot),
            "parts": parts,
        }
        manifest = json.loads(json.dumps(manifest))
        text = json.dumps(manifest | {"crc32": _checksum(manifest)})
        write_file(path / f"{commit_id}-manifest.tmp", text.encode())
        _sync_folder(path)
    except BaseException:
        if old or not (path / MANIFEST).exists():
            _sweep(path, kept)
        raise
    os.replace(path / f"{commit_id}-manifest.tmp", path / MANIFEST)
    _sync_folder(path)
    _sweep(path, parts)


def _link(path: Path, names: set[str], link_sources: Iterable[Path]) -> dict[str, Any]:
    """The entries of those named parts that the link sources have."""
    linked = {}
    for link_source in link_sources:
        for name, entry in read_manifest(link_source)["parts"].items():
            if name in names and name not in linked:
                with contextlib.suppress(OSError):  # without hard links, the part is written
                    for file in (name_file(name, key) for key in entry["arrays"]):
                        os.link(link_source / file, path / file)
                    linked[name] = entry
    return linked


def _is_there(path: Path, part: Part, entry: dict[str, Any], trusted: bool) -> bool:
    for key, array in schema.encode_part(part)[1].items():
        name = name_file(part.name, key)
        if not has_size_for(os.path.join(path, name), array):  # a Path costs more than the look
            return False
        if not trusted:
            try:
                read_array(path / name, entry["arrays"][key], verify=True, scattered=False)
            except (DamagedIndexError, *DAMAGE, *DAMAGE_IN_HEADER):
                return False
    return True


def _write_part(path: Path, part: Part, commit_id: str) -> dict[str, Any]:
    part.verify(again=True)
    (settings, arrays), entries = schema.encode_part(part), {}
    for key in arrays:
        file = path / name_file(part.name, key)
        require(OUR_FILE.fullmatch(file.name), f"an array cannot be named {key!r}")
        entries[key] = write_array(file, arrays[key], path / f"{commit_id}-array.tmp")
    return {"settings": settings, "arrays": entries}


def _sync_folder(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _list_unused(path: Path, parts: Collection[str]) -> list[Path]:
    return [path / f for f in os.listdir(path) if f[:16] not in parts and OUR_FILE.fullmatch(f)]


def _sweep(path: Path, parts: Collection[str]) -> None:
    """Delete our files that belong to none of these parts. Readers keep what they have mapped."""
    for file in _list_unused(path, parts):
        with contextlib.suppress(OSError):  # the next save tries again
            file.unlink()


def erase_unused(path: Path) -> None:
    """As a save's sweep, but durably, and a file that cannot be deleted is an error."""
    with lock(path):
        for file in _list_unused(path, read_manifest(path)["parts"]):
            file.unlink()
        _sync_folder(path)
