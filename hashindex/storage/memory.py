"""Arrays as the kernels need them: aligned, with room to read a whole vector past their end."""

import contextlib
import math
import mmap
from typing import Any

import numpy as np

SLACK = 128
HUGE_PAGE = 2 << 20


def allocate(shape: tuple[int, ...], dtype: Any, huge: bool = True) -> np.ndarray:
    """Zeros. Large arrays lie on huge pages, which make random reads much faster."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size < HUGE_PAGE // 4:
        raw, alignment = np.zeros(size + 64 + SLACK, np.uint8), 64
    else:
        private = {"flags": mmap.MAP_PRIVATE} if hasattr(mmap, "MAP_PRIVATE") else {}
        memory = mmap.mmap(-1, size + 2 * HUGE_PAGE, **private)
        if huge:
            prefer_huge_pages(memory)
        raw, alignment = np.frombuffer(memory, np.uint8), HUGE_PAGE
    start = -raw.ctypes.data % alignment
    return raw[start : start + size].view(dtype).reshape(shape)


def prefer_huge_pages(memory: mmap.mmap) -> None:
    with contextlib.suppress(AttributeError, OSError):  # only some systems have them
        memory.madvise(mmap.MADV_HUGEPAGE)


def own_copy(array: np.ndarray, dtype: Any = None) -> np.ndarray:
    copy = allocate(array.shape, dtype or array.dtype)
    copy[...] = array
    return copy
