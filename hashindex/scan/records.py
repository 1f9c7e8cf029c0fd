"""The structures that Python fills and the kernels read. Arrays appear as their addresses."""

from typing import Any, NamedTuple

import numpy as np

from hashindex.scan.simd import record

BIG = 3e38  # the score of padding, above every real one
FLOAT32, FLOAT16, UINT8, INT8, SKETCH = range(5)  # how a segment holds its vectors
SEARCH, EXACT, ROUTE, ROUTE_PROJECTED = range(4)  # what a job does
ALL = 2**31  # groups
PACKED_BYTES = 4 << 20
WORST = 2**63 - 1  # the key of an empty place in a result


class Plan(NamedTuple):
    """How hard to search. `probes`, unless 0, stands in for `threshold`."""

    threshold: float = 0.0
    groups: int = ALL
    margin: float = 2.0
    probes: int = 0
    caution: float = 0.1
    """The share of its entropy that a query adds to the threshold: unsure ones probe further."""
    reach: float = BIG
    """A query with no row this near is too unlike the calibration's to trust the plan. Under
    inner product it is for a query of unit length."""
    depth: int = 1
    breadth: float = 0.0
    """Entries that the probed buckets must hold, whatever the threshold."""
    fewest: float = 0.0
    """The same, counting only buckets that hold an admitted row."""


def _struct(integers: str, reals: str = "") -> np.dtype:
    fields = [(name, "i8") for name in integers.split()] + [(name, "f8") for name in reals.split()]
    return np.dtype(fields, align=True)


# `first` is the number of its first row among all segments. An address is 0 where there is no
# such array: without `spans` it is searched whole; with `keys` its buckets are plain lists.
SEGMENT = _struct(
    "rows first kind vectors row_bytes sketch sketch_bytes centre lengths ids first_id admitted"
    " keys lists spans members blocks masks",
    "copies",
)
MODEL = _struct(
    "width mean projection projection_bytes row_bytes parts bounds codewords buckets centres"
    " router sizes groups group_router spans members blocks",
    "unit code_error router_error",
)
# `depth` is how many rows, admitted or not, may lie within the k-th result. `given` holds
# `given_count` values a query: region keys, or the rows that FAISS found. A query's sorted
# excluded rows run from `excluded_starts[query]`; `hide` also keeps them out of the scan.
# `deeper` jobs follow this one. `share` is that of the rows admitted, if the segments have masks.
JOB = _struct(
    "mode metric dim k depth segments segment_count model numbered probes groups"
    " given given_count excluded excluded_starts hide deeper",
    "threshold margin caution reach breadth fewest share",
)
PLAN = np.dtype([(name, JOB[name]) for name in Plan._fields])
# One thread's buffers, then the state of the query in hand.
BUFFERS = (
    "query shifted decoded shorts projected projected_shorts tables"
    " float_tables counting dots scales biases minima picks costs buckets probed block_list ends"
    " bases slacks estimates hopes rows refused lower top sorted seen seen_rows rivals weights"
    " visits aside aside_strides spare_estimates spare_hopes spare_list packed"
)
WORK = _struct(
    BUFFERS
    + " block_capacity found settled kept dropped in_sequence rival_count excluded excluded_count"
    " listed_to are_packed visit runs stride aside_count walled scanned reranked",
    "bound length projected_step table_step estimate_bound",
)
as_segment, as_model, as_job, as_work = map(record, (SEGMENT, MODEL, JOB, WORK))
SEGMENT_BYTES, JOB_BYTES = SEGMENT.itemsize, JOB.itemsize


def address(array: np.ndarray | None) -> int:
    return 0 if array is None else array.ctypes.data


def fill(dtype: np.dtype, **fields: Any) -> np.ndarray:
    """A record with these fields, and 0 in the others. The caller keeps its arrays alive."""
    values = (fields.get(name, 0) for name in dtype.names or ())
    plain = (address(v) if v is None or isinstance(v, np.ndarray) else v for v in values)
    return np.array([tuple(plain)], dtype)
