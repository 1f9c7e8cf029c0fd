"""Numba's compiler, with a cache that follows every file a kernel is made of."""

import contextlib
import functools
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba

# Numba's cache watches only the file that defines a function, and these are inlined into it.
_SOURCES = zlib.crc32(b"".join(p.read_bytes() for p in sorted(Path(__file__).parent.glob("*.py"))))
_njit: Any = numba.njit  # its type stubs leave out the options used here


def jit(function: Callable[..., Any], **options: Any) -> Any:
    """Compile a function that Python calls: cached on disk, and run without the GIL."""
    function.__qualname__ += f"_{_SOURCES:08x}"
    compiled = _njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True, **options)(function)
    with contextlib.suppress(RuntimeError):  # no folder is writable: compile in each process
        compiled.enable_caching()
    return compiled


def inner(function: Callable[..., Any], **options: Any) -> Any:
    """Compile a function that only kernels call. It takes numbers, records and vectors."""
    compiled: Any = _njit(
        error_model="numpy", _nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True, **options
    )(function)
    # Numba would compile it once more for each constant that it is called with.
    template = compiled.get_call_template
    compiled.get_call_template = lambda args, keywords: template(
        tuple(map(numba.types.unliteral, args)), keywords
    )
    return compiled


inlined = functools.partial(inner, forceinline=True)
