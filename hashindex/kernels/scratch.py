"""The kernels' working memory. A search borrows one set of buffers, so searches share none."""

import math
from collections.abc import Iterator
from typing import Any, get_args, get_origin

import numpy as np

from hashindex.core.memory import allocate
from hashindex.kernels import language
from hashindex.kernels.language import Ptr, f32, i16, i32, i64, u8
from hashindex.kernels.records import MAX_REDUCED_DIM

PACKED_BYTES = 4 << 20
MAX_BATCH = 4096  # queries in one call of `search_batch`
# After each buffer, since kernels write whole vectors. An odd number of cache lines also spreads
# the buffers over the cache's sets.
SPARE_BYTES = 7 * 64


class PerDim[T](Ptr[T]):
    """A buffer with an element for each dimension, original or reduced."""


class PerEntry[T](Ptr[T]):
    """One for each row, entry or bucket of the index, whichever are most."""


class PerBlock[T](Ptr[T]):
    """One for every 16 of those."""


class PerCodeword[T](Ptr[T]):
    """16 for each subquantizer."""


class PerTableRow[T](Ptr[T]):
    """One for each row of the projection or of the group router."""


class PerQuery[T](Ptr[T]):
    """One for each query of a batch."""


class PerQueryDim[T](Ptr[T]):
    """One for each reduced dimension of each of those."""


class Packed[T](Ptr[T]):
    """PACKED_BYTES of them."""


class Digits:
    """A query in 14-bit integers, each split into two bytes so that VNNI can multiply it."""

    step: float  # what one unit stands for
    total: int  # of the integers
    lines: PerDim[i16]  # for each 64 values: 64 bytes that count 128, then 64 that count 1


class BlockScan:
    """A queue of blocks of 4-bit codes, and their entries' scores once they are scanned."""

    capacity: int  # in blocks
    blocks: PerBlock[i32]
    bases: PerBlock[f32]  # added to every score of the block
    margins: PerBlock[f32]  # the error that is allowed for, per unit of an entry's scale
    estimates: PerEntry[f32]
    lower_bounds: PerEntry[f32]


class Scratch:
    # The query.
    query: PerDim[f32]  # zero-padded; at unit length under cosine
    length: float  # before that
    bits: PerDim[u8]  # under Hamming distance; zero-padded
    bit_mask: PerDim[u8]  # 255 for each of those bytes, then zeros
    centred: PerDim[f32]  # less the mean or centre of the table that it is to meet
    centred_digits: Digits
    centred_shorts: PerDim[i16]
    projected: PerDim[f32]
    unstretched: PerDim[f32]  # `projected`, kept here while the router sees it longer
    stretch: float  # by how many times; see `route.aim`
    projected_digits: Digits
    float_lookup: PerCodeword[f32]  # the projected query's product with each codeword
    lookup: PerCodeword[u8]  # the same in 7 bits
    lookup_step: float
    excluded: Ptr[i64]
    excluded_count: int
    step: int  # its place in the escalation schedule

    # The batch; see batch.py.
    batch_points: PerQueryDim[f32]
    batch_keys: PerQuery[i64]  # of each query's best group and its position
    batch_order: PerQuery[i64]  # the same, sorted

    # Products with rows of a table.
    identity: PerTableRow[i32]  # 0, 1, 2 and so on: the list of all rows
    in_sequence: bool  # whether the listed rows are so dense that prefetching would not help
    dots: PerEntry[i32]
    steps: PerEntry[f32]
    biases: PerEntry[f32]
    squares: PerEntry[i32]  # of the lengths of SQ8 codes or rows of bytes

    # Selection.
    minima: PerEntry[f32]
    positions: PerEntry[i32]  # of the scores within a limit
    picked_rows: PerEntry[i32]  # the rows that those scores belong to
    picked_scores: PerEntry[f32]

    # Routing.
    group_costs: PerTableRow[f32]
    open_groups: int  # whose costs are then BIG
    router_scan: BlockScan
    router_blocks: int  # in that
    shortlisted: int
    shortlist: PerEntry[i32]  # the buckets whose exact cost is known
    costs: PerEntry[f32]  # theirs
    sizes: PerEntry[f32]  # theirs
    entropy: float  # of the router's softmax
    offset: float  # of the query from its best bucket; see route.py
    probed: PerEntry[i32]
    route_keys: PerEntry[i64]
    sorted_route: PerEntry[i64]

    # Scanning. Each pass of a query adds one run of blocks for each segment.
    serial: int  # of the query, among all that have used these buffers
    scanned_by: PerEntry[i64]  # for each bucket, the serial of the last query to scan it
    unscanned: PerEntry[i32]  # the probed buckets that are new in this pass
    centre_scores: PerEntry[f32]  # theirs
    code_margins: PerEntry[f32]  # theirs
    bucket_scan: BlockScan
    run_ends: PerEntry[i32]
    run_middles: PerEntry[i32]  # where the blocks of the route's less likely half begin
    run_count: int
    estimate_bound: float  # entries whose lower bound is within this become candidates

    # The candidates' estimates, and their errors; see self_check.py.
    error_count: int
    noted_estimates: PerEntry[f32]
    errors: PerEntry[f32]

    # One segment's candidates.
    seen: PerEntry[u8]  # a bit per row
    seen_rows: PerEntry[i32]
    candidates: PerEntry[i32]
    candidate_scores: PerEntry[f32]  # the estimate of each
    candidate_count: int
    late_count: int  # of those, how many only the less likely half of the route holds
    late_share: float  # the same, as a share of every segment's candidates
    rejects: PerEntry[i32]  # those that the filter does not allow
    reject_count: int
    distance_bounds: PerEntry[f32]
    measured: PerEntry[f32]  # true distances
    decoded: PerDim[f32]  # one SQ8 code, as floats
    packed: Packed[u8]  # see packed.py
    is_packed: bool

    # What shows how deep a filtered search's results lie; see filter_depth.py and masks.py.
    sample_stride: int
    sampled_estimates: PerEntry[f32]  # of filtered-out entries, 16 for each sampled block
    sampled_strides: PerBlock[i32]
    sampled_count: int  # in blocks
    reject_distances: PerEntry[f32]
    reject_weights: PerEntry[f32]  # how many filtered-out rows each stands for
    reject_distance_count: int
    excluded_ball: bool  # whether the filter seems to remove just the rows within some radius

    # The result, as keys of a distance and a row.
    top: PerEntry[i64]
    next_top: PerEntry[i64]  # sorting writes here, and the two change places
    found: int
    sorted_count: int
    bound: float  # the k-th distance, once there is one

    # Running totals, for statistics.
    scanned: int
    reranked: int


def _allocations(record: type, counts: dict[type, int]) -> Iterator[int]:
    """The bytes of a record and of all that it owns, in the order in which `_fill` takes them."""
    yield language.dtype_of(record).itemsize
    for kind in language.fields_of(record).values():
        if get_origin(kind) in counts:
            yield (
                counts[get_origin(kind)] * np.dtype(language.SCALARS[get_args(kind)[0]]).itemsize
                + SPARE_BYTES
            )
        elif kind in (Digits, BlockScan):
            yield from _allocations(kind, counts)


def _fill(record: type, counts: dict[type, int], buffers: Iterator[np.ndarray]) -> np.ndarray:
    filled = next(buffers).view(language.dtype_of(record))
    for name, kind in language.fields_of(record).items():
        if get_origin(kind) in counts:
            filled[name] = language.address(buffer := next(buffers))
            if name == "identity":
                buffer.view(np.int32)[:] = np.arange(len(buffer) // 4)
        elif kind in (Digits, BlockScan):
            filled[name] = language.address(_fill(kind, counts, buffers))
        elif name == "capacity":
            filled[name] = counts[PerBlock]
    return filled


def carve(sizes: list[int]) -> list[np.ndarray]:
    """Buffers within one allocation, which any of them keeps alive. Unused pages cost nothing."""
    starts = np.cumsum([0, *(64 * math.ceil(size / 64) for size in sizes)]).tolist()
    memory = allocate((starts[-1],), np.uint8, sparse=True)
    return [memory[start : start + size] for start, size in zip(starts, sizes, strict=False)]


def make_scratch(dim: int, entries: int, groups: int) -> np.ndarray:
    """A Scratch record, with room for the worst case."""
    counts: dict[Any, int] = {
        PerDim: max(dim, MAX_REDUCED_DIM),
        PerEntry: entries,
        PerBlock: entries // 16,
        PerCodeword: 16 * MAX_REDUCED_DIM,
        PerTableRow: max(groups, MAX_REDUCED_DIM),
        PerQuery: MAX_BATCH,
        PerQueryDim: MAX_BATCH * MAX_REDUCED_DIM,
        Packed: PACKED_BYTES,
    }
    return _fill(Scratch, counts, iter(carve(list(_allocations(Scratch, counts)))))


_idle: dict[tuple[int, int, int], list[np.ndarray]] = {}


class Pool:
    """Scratch for indexes of about one size. `idle.pop()` and `idle.append()` need no lock."""

    def __init__(self, dim: int, entries: int, groups: int) -> None:
        self._sizes = (dim, 1 << max(entries, 4095).bit_length(), 1 << groups.bit_length())
        self.idle = _idle.setdefault(self._sizes, [])

    def borrow(self) -> np.ndarray:
        try:
            return self.idle.pop()
        except IndexError:
            return make_scratch(*self._sizes)
