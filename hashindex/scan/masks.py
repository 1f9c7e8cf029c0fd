"""Which entries of each block a filter admits, so that blocks with none need not be read.

A block's mask is worked out when a search first meets it, and kept with the filter: 0 until then,
and afterwards 1 more than its 16 bits. Threads that race write the same value.

Refused rows still show how far down the results lie, so one block in every `work.stride` is
scanned whatever it holds, and only there do refused entries become candidates.
"""

from typing import Any

from hashindex.scan.compiling import inner
from hashindex.scan.records import BIG, SEGMENT_BYTES, as_segment
from hashindex.scan.select import REAL
from hashindex.scan.simd import (
    append_lanes,
    at_most,
    count_ones,
    floats,
    i32,
    load_floats,
    load_ints,
    lowest_one,
    prefetch,
    store,
    to_floats,
    u8,
    where_set,
)

ALL_LANES = 0xFFFF


@inner
def work_out(segment: Any, block: int) -> None:
    members, bits, mask = i32(segment.members + 64 * block), u8(segment.admitted), 0
    for lane in range(16):
        sound = (members[lane] >= 0) & (members[lane] < segment.rows)
        row = members[lane] * sound
        mask |= (bits[row >> 3] >> (row & 7) & sound) << lane
    i32(segment.masks)[block] = mask + 1


@inner
def occupied(segment: Any, first: int, count: int) -> int:
    """A bit for each of up to 16 blocks from `first`, set if it has an admitted entry."""
    at, inside = segment.masks + 4 * first, (1 << min(count, 16)) - 1
    unknown = at_most(to_floats(load_ints(at)), floats(0.0)) & inside
    while unknown:
        work_out(segment, first + lowest_one(unknown))
        unknown &= unknown - 1
    return at_most(floats(2.0), to_floats(load_ints(at))) & inside


@inner
def send_for_masks(segment: Any, buckets: int, count: int) -> None:
    for i in range(count):
        prefetch(segment.masks + 4 * i32(segment.spans)[2 * i32(buckets)[i]])


@inner
def admitted_in(segment: Any, span: int) -> int:
    """How many entries of one list are admitted."""
    first, count, admitted = i32(span)[0], (i32(span)[1] + 15) >> 4, 0
    for i in range(0, count, 16):
        occupied(segment, first + i, count - i)
    for i in range(count):
        admitted += count_ones(i32(segment.masks)[first + i] - 1)
    return admitted


@inner
def holds_admitted(job: Any, bucket: int) -> bool:
    """Whether a bucket has an admitted entry in any segment, as far as masks can tell."""
    masked = False
    for number in range(job.segment_count):
        segment = as_segment(job.segments + number * SEGMENT_BYTES)
        if segment.masks:
            span, masked = i32(segment.spans + 8 * bucket), True
            count = (span[1] + 15) >> 4
            for i in range(0, count, 16):
                if occupied(segment, span[0] + i, count - i):
                    return True
    return not masked


@inner
def queue_admitted(work: Any, segment: Any, at: int, span: int, base: float, slack: float) -> int:
    """As `blocks.queue`, but only the blocks that have an admitted entry or are in the sample."""
    first, count, stride = i32(span)[0], (i32(span)[1] + 15) >> 4, work.stride
    count = min(count, work.block_capacity - at)
    every = ALL_LANES // ((1 << min(stride, 16)) - 1)
    for i in range(0, count, 16):
        sampled = every << min(-(first + i) & (stride - 1), 16) & (1 << min(count - i, 16)) - 1
        store(work.bases + 4 * at, floats(base))
        store(work.slacks + 4 * at, floats(slack))
        wanted = occupied(segment, first + i, count - i) | sampled
        at += append_lanes(work.block_list + 4 * at, wanted, first + i)
    return at


@inner
def hide_refused(work: Any, segment: Any, begin: int, end: int) -> None:
    """Drop refused entries' scores. In the sample their hopes stay; estimates are set aside."""
    listed, masks, stride, aside = i32(work.block_list), i32(segment.masks), work.stride, work.aside
    estimates, hopes, nothing = work.estimates, work.hopes, floats(BIG)
    count, strides = work.aside_count, i32(work.aside_strides)
    for i in range(begin, end):
        mask, sampled = masks[listed[i]] - 1, listed[i] & (stride - 1) == 0
        scores = load_floats(estimates + 64 * i)
        refused = where_set(mask, nothing, scores)
        store(aside + 64 * count, refused)
        strides[count] = stride
        count += sampled & (at_most(refused, floats(REAL)) != 0)  # so never on a later pass
        store(estimates + 64 * i, where_set(mask, scores, nothing))
        mask |= ALL_LANES * sampled
        store(hopes + 64 * i, where_set(mask, load_floats(hopes + 64 * i), nothing))
    work.aside_count = count


@inner
def refused_weight(work: Any, segment: Any) -> float:
    """How many rows each refused candidate stands for: any of its copies may be in the sample."""
    return 1 / (1 - (1 - 1 / work.stride) ** max(segment.copies, 1.0)) if work.stride > 1 else 1.0


@inner
def refused_within(work: Any, limit: float) -> int:
    """About how many refused entries have estimates within a limit."""
    count = 0
    for i in range(work.aside_count):
        within = at_most(load_floats(work.aside + 64 * i), floats(limit))
        count += i32(work.aside_strides)[i] * count_ones(within)
    return count
