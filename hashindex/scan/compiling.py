"""Numba's compiler, with a cache that follows the whole package."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba


def jit(function: Callable[..., Any]) -> Any:
    """Compile an ordinary array function, cached on disk and run without the GIL."""
    return numba.njit(nogil=True, error_model="numpy", cache=True)(function)
