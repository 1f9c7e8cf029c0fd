"""Arrays as .npy files, with spare bytes at the end so that kernels may read them in place.

An array whose key ends in .arrow holds the bytes of a whole Arrow file, and is saved as just that.
"""

import functools
import io
import math
import os
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from hashindex.core.mapped import MappedFile
from hashindex.core.memory import SLACK, advise, own_copy
from hashindex.core.part import require

MIN_MAPPED_BYTES = 1 << 18  # bytes; a smaller file is read, and checked at once
ARROW = ".arrow"


def name_file(part: str, key: str) -> str:
    return f"{part}-{key}" if key.endswith(ARROW) else f"{part}-{key}.npy"


def _frame(path: Path | str, array: np.ndarray) -> tuple[bytes, bytes]:
    """What comes before the values in this file, and after them."""
    if os.fspath(path).endswith(ARROW):
        return b"", b""
    return _make_header(array.dtype.str, array.shape), bytes(SLACK)


@functools.lru_cache(maxsize=1024)  # every save asks again for those of the files that it keeps
def _make_header(dtype: str, shape: tuple[int, ...]) -> bytes:
    header, fields = io.BytesIO(), {"descr": dtype, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(header, fields)
    return header.getvalue()


def checksum(array: np.ndarray) -> int:
    return zlib.crc32(array.reshape(-1).view(np.uint8).data)


def has_size_for(path: Path | str, array: np.ndarray) -> bool:
    size = sum(map(len, _frame(path, array))) + array.nbytes
    try:
        return os.stat(path).st_size == size
    except FileNotFoundError:
        return False


def write_file(path: Path, *pieces: Any) -> None:
    with open(path, "wb") as file:
        for piece in pieces:
            file.write(piece)
        file.flush()
        os.fsync(file.fileno())


def write_array(path: Path, array: np.ndarray, temporary: Path) -> dict[str, Any]:
    """Returns the file's entry in the manifest. A reader may have mapped a file of this name, so
    it is replaced, never rewritten.
    """
    array = np.asarray(array, order="C")
    values = array.reshape(-1).view(np.uint8).data
    header, slack = _frame(path, array)
    write_file(temporary, header, values, slack)
    os.replace(temporary, path)
    return {"dtype": array.dtype.str, "shape": array.shape, "crc32": checksum(array)}


def read_array(path: Path, entry: dict[str, Any], verify: bool, scattered: bool) -> np.ndarray:
    """Small files are always checked in full, since they are read anyway. Of a `scattered` one,
    the system is to read only the pages that are touched.
    """
    dtype, shape = np.dtype(entry["dtype"]), tuple(entry["shape"])
    require(dtype.kind in "biuf" and min(shape, default=0) >= 0, f"{path.name} is not numeric")
    with open(path, "rb") as file:
        size, found = math.prod(shape) * dtype.itemsize, os.fstat(file.fileno()).st_size
        if framed := path.suffix != ARROW:
            np.lib.format.read_magic(file)
            stated = np.lib.format.read_array_header_1_0(file)
            require(stated == (shape, False, dtype), f"{path.name} holds another array")
        start, wanted = file.tell(), file.tell() + size + SLACK * framed
        require(found == wanted, f"{path.name} has {found:,} bytes, not {wanted:,}")
        if size < MIN_MAPPED_BYTES:
            array = own_copy(np.frombuffer(file.read(size), dtype).reshape(shape))
            require(checksum(array) == entry["crc32"], f"{path.name} fails its checksum")
            return array
        mapped = MappedFile.of(file, slice(start, start + size), entry["crc32"])
    if framed:  # of metadata, a search reads only a few rows or one column
        advise(mapped, "MADV_RANDOM" if scattered else "MADV_HUGEPAGE")
    if verify:
        mapped.verify()
    return np.ndarray(shape, dtype, mapped, start)
