"""The index and the search, as Python describes them to the kernels."""

from typing import Any, NamedTuple, cast

from hashindex.kernels.language import Ptr, f32, i32, i64, u8

BIG = 3e38  # the score of padding, above every real one
FLOAT32, FLOAT16, UINT8, INT8, SQ8, BITS = range(6)  # how a segment stores its vectors
ALL_GROUPS = 2**31
NO_GUARD, GUARD_ENTROPY_WEIGHT = -1e9, 0.5
MAX_REDUCED_DIM = 1024
UNSURE = -2  # in place of a first result; see `search_batch`


class Plan(NamedTuple):
    """How hard to search."""

    threshold: float = 0.0
    """A bucket is probed if its negative log-probability, per row, is at most this."""
    groups: int = ALL_GROUPS
    """How many groups of buckets the router opens."""
    margin: float = 2.0
    """In standard deviations of coding error: how far off an estimate is assumed to be."""
    probes: int = 0
    """FAISS's nprobe. Unless it is 0, it replaces `threshold`."""
    entropy_weight: float = 0.1
    """How much of the router's entropy is added to the threshold: unsure queries probe more."""
    ood_radius: float = BIG
    """A query with no row this near is out of distribution, so the plan is not trusted for it.
    Under inner product it is for a query of unit length."""
    depth: int = 1
    """The unfiltered rank down to which the plan delivers its recall."""
    min_entries: float = 0.0
    """Entries that the probed buckets must hold, whatever the threshold."""
    min_allowed_entries: float = 0.0
    """The same, counting only buckets that hold a row that the filter allows."""
    checks_depth: bool = True
    """Without a recall target, any k results will do, however deep they lie."""
    miss_rate: float = 0.0
    """The share of neighbours that may be missed; see self_check.py. With 0, nothing is checked."""
    max_late_share: float = 1.0
    """Of the candidates, that may come from the less likely half of the probed buckets."""
    guard: float = NO_GUARD
    """A second threshold, for queries that are unlike the rows; see route.py."""
    shifts: Ptr[f32] = cast(Any, 0)
    """For each bucket, what is added to both thresholds if it is the query's best."""


class Span:
    """One inverted list."""

    start: i32  # its first block; or its first member, where there are no blocks
    size: i32  # in entries


class SegmentView:
    """A run of rows. A pointer is null where the segment has no such array."""

    rows: int
    first: int  # the number of its first row among all segments
    kind: int  # of `vectors`
    vectors: Ptr[u8]
    row_bytes: int
    sq8: Ptr[u8]  # an int8 table of the vectors less `centre`
    sq8_bytes: int  # per row
    centre: Ptr[f32]
    lengths: Ptr[f32]
    ids: Ptr[i64]  # without them, ids count up from `first_id`
    first_id: int
    allowed: Ptr[u8]  # a bit per row; without it, every row is allowed
    spans: Ptr[Span]  # without them, the segment is searched exhaustively
    members: Ptr[i32]  # the row of each entry
    blocks: Ptr[u8]  # the entries' 4-bit codes, which take no bytes if the rows are bits
    copies: Ptr[u8]  # the entries' own rows of bits, block by block; see bits.py
    keys: Ptr[i64]  # where there are no blocks: the sorted bucket of each span
    key_count: int
    masks: Ptr[i32]  # `allowed`, block by block; see masks.py
    replicas: float  # entries per row


class ModelView:
    """The projection, the codebook and the router. Tables are described in tables.py."""

    reduced_dim: int
    scale: float
    mean: Ptr[f32]
    origin: Ptr[f32]  # the zero vector, projected; null if `shortest` is 0
    shortest: float  # the router sees no query nearer to `origin` than this
    projection: Ptr[u8]  # a table with a row for each reduced dimension
    projection_bytes: int  # per row
    subquantizers: int
    bounds: Ptr[i32]  # the first dimension of each subspace, then `reduced_dim`
    codewords: Ptr[f32]  # 16 for each reduced dimension
    code_error: float
    radius_per_scale: float  # an entry's distance from its centre, per unit of its scale; or 0
    buckets: int
    centres: Ptr[u8]  # a table with a row for each bucket
    router: Ptr[u8]  # likewise
    row_bytes: int  # of those two, and of `group_router`
    sizes: Ptr[f32]  # the cost of scanning each bucket, in entries
    groups: int
    group_router: Ptr[u8]  # a table with a row for each group
    spans: Ptr[Span]  # each group's buckets, as a list of 4-bit codes of their router weights
    members: Ptr[i32]
    blocks: Ptr[u8]
    router_error: float


class Job:
    """Everything about a search but its queries."""

    metric: int
    dim: int
    width: int  # the values of a query: one for each dimension, or for each byte of its bits
    k: int
    segments: Ptr[SegmentView]
    segment_count: int
    model: ModelView  # null if the buckets or candidates are preassigned
    plans: Ptr[Plan]  # the escalation schedule, in order of depth
    plan_count: int
    numbered: bool  # whether results are row numbers, not ids
    projected: bool  # whether the queries of a routing job are projected already
    route_traits: Ptr[f32]  # each query's entropy and offset, from a routing job to FAISS's search
    preassigned: Ptr[i64]  # for each query: region keys, or the rows that FAISS found
    preassigned_count: int  # per query
    preassigned_scores: Ptr[f32]  # FAISS's estimate of each row, then the least that it left out
    score_scale: float  # the projection's
    excluded: Ptr[i64]  # each query's sorted excluded rows, end to end
    excluded_starts: Ptr[i64]
    leave_out: bool  # whether excluded rows are treated as absent, as calibration needs
    allowed_share: float  # of all rows, if the segments have masks; otherwise 0
