"""The subset of Python that kernels are written in. Importing a kernel does not import Numba.

A kernel's annotations are its signature. It takes and returns numbers, SIMD vectors, pointers,
arrays and records, and allocates nothing. A *record* is any class with annotated fields: kernels
read it as a C struct, and Python holds it as a structured NumPy array from `make_record`.
"""

import annotationlib
import functools
import struct
from collections.abc import Callable
from ctypes import c_ssize_t
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self, cast, get_args

import numpy as np

from hashindex.kernels.toolchain import loader

type u8 = int
type i8 = int
type i16 = int
type i32 = int
type i64 = int
type u64 = int
type f32 = float
SCALARS: dict[Any, str] = {
    **{u8: "uint8", i8: "int8", i16: "int16", i32: "int32", i64: "int64", u64: "uint64"},
    **{f32: "float32", bool: "bool", int: "int64", float: "float64"},
}
type Array1[T] = np.ndarray
type Array2[T] = np.ndarray


class Ptr[T]:
    """A C pointer: arithmetic counts elements, nothing is bounds-checked, and null is false."""

    if TYPE_CHECKING:

        def __getitem__(self, index: int) -> T: ...
        def __setitem__(self, index: int, value: Any) -> None: ...
        def __add__(self, count: int) -> Self: ...


@dataclass(eq=False)
class Kernel:
    function: Callable[..., Any]
    exported: bool = False
    inline: bool = False
    reassociate: bool = False
    """Whether float sums may be reordered, which lets LLVM vectorise them."""

    @property
    def symbol(self) -> str:
        return f"{self.function.__module__}.{self.function.__name__}"

    @functools.cached_property
    def native(self) -> Callable[..., Any]:
        """An exported kernel as a built-in function, for callers that count nanoseconds."""
        return loader.load_kernels().function(self.symbol)

    def __call__(self, *arguments: Any) -> Any:
        return self.native(*arguments)


def kernel[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """A function that only other kernels call."""
    return cast(Any, Kernel(function))


def inlined[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    return cast(Any, Kernel(function, inline=True))


def exported(function: Callable[..., Any]) -> Kernel:
    """A kernel that Python calls, and that runs without the GIL. Its pointers, arrays and records
    are passed as C-ordered NumPy arrays of exactly their type; anything else is a TypeError.
    """
    return Kernel(function, exported=True)


def exported_reassociating(function: Callable[..., Any]) -> Kernel:
    return Kernel(function, exported=True, reassociate=True)


@functools.cache
def fields_of(record: type) -> dict[str, Any]:
    return annotationlib.get_annotations(record)


@functools.cache
def dtype_of(record: type) -> np.dtype:
    """Pointers, to elements or to other records, are stored as addresses."""
    fields = fields_of(record).items()
    return np.dtype([(name, SCALARS.get(kind, "int64")) for name, kind in fields], align=True)


@functools.cache
def _element_types(record: type) -> dict[str, np.dtype]:
    """Of the pointers that take one type of array. A pointer to bytes takes any, as in C."""
    elements = {name: next(iter(get_args(kind)), u8) for name, kind in fields_of(record).items()}
    return {name: np.dtype(SCALARS[e]) for name, e in elements.items() if e in SCALARS and e != u8}


@functools.cache
def _packer(record: type) -> struct.Struct:
    layout = dtype_of(record)
    return struct.Struct("".join(layout[name].char for name in fields_of(record)) + "0q")


def address(array: np.ndarray | None) -> int:
    """Read where NumPy's C structure keeps it. `array.ctypes.data` takes three times as long, and
    the first search after each change asks for dozens.
    """
    return 0 if array is None else c_ssize_t.from_address(id(array) + object.__basicsize__).value


def make_record(record: type, /, **values: Any) -> np.ndarray:
    """Fields that are not given are zero. The caller keeps alive the arrays that it points to."""
    fields, elements = dict.fromkeys(fields_of(record), 0), _element_types(record)
    for name, value in values.items():
        if name not in fields:
            raise TypeError(f"{record.__name__} has no field {name!r}")
        if isinstance(value, np.ndarray):
            if name in elements and value.dtype != elements[name]:
                raise TypeError(f"{record.__name__}.{name} is {elements[name]}, not {value.dtype}")
            fields[name] = address(value)
        elif value is not None:
            fields[name] = value
    return np.frombuffer(bytearray(_packer(record).pack(*fields.values())), dtype_of(record))


def join_records(record: type, arrays: list[np.ndarray]) -> np.ndarray:
    """A copy of them, end to end. NumPy's own copy goes field by field, and is far slower."""
    return np.frombuffer(bytearray().join(map(np.ndarray.tobytes, arrays)), dtype_of(record))
