"""Finding the smallest of many scores, without heaps and with few branches."""

from typing import Any

from hashindex.scan.compiling import inner
from hashindex.scan.records import BIG
from hashindex.scan.simd import (
    append_lanes,
    at_most,
    at_most_or,
    bits_float,
    count_ones,
    float_bits,
    floats,
    i64,
    keys_below,
    largest,
    load_floats,
    maximum,
    minimum,
    smallest,
    store,
)

REAL = BIG / 2  # scores above this are padding
FEW_KEYS = 400  # up to here, ranking keys by counting beats a heap


@inner
def cutoff(work: Any, scores: int, vectors: int, want: int) -> float:
    """A score that at least `want` scores reach, and not many more; or REAL, if there are fewer.

    It bisects on the minima of a few scores each, so the count runs up to a third over.
    """
    slots = want // 6 + 1
    if vectors > 2 * slots:
        minima = work.minima
        for slot in range(slots):
            least = floats(BIG)
            for i in range(slot, vectors, slots):
                least = minimum(load_floats(scores + 64 * i), least)
            store(minima + 64 * slot, least)
        scores, vectors = minima, slots
    lows, highs, reached = floats(BIG), floats(-BIG), 0
    for i in range(vectors):
        x = load_floats(scores + 64 * i)
        lows, highs = minimum(x, lows), maximum(at_most_or(x, floats(REAL), highs), highs)
        reached += count_ones(at_most(x, floats(REAL)))
    if reached < want:
        return REAL
    low, high = smallest(lows), largest(highs)
    if want == 1:
        return low
    for _ in range(40):
        if reached <= want + want // 8:
            break
        middle = low + (high - low) * 0.5
        count = 0
        for i in range(vectors):
            count += count_ones(at_most(load_floats(scores + 64 * i), floats(middle)))
        enough = count >= want
        low = low if enough else middle
        high = middle if enough else high
        reached = count if enough else reached
    highs = floats(-BIG)
    for i in range(vectors):
        highs = maximum(at_most_or(load_floats(scores + 64 * i), floats(high), highs), highs)
    return largest(highs)


@inner
def pick(scores: int, vectors: int, limit: float, out: int) -> int:
    """List the positions of the scores within a limit."""
    count = 0
    limits = floats(min(limit, REAL))
    for i in range(vectors):
        count += append_lanes(
            out + 4 * count, at_most(load_floats(scores + 64 * i), limits), 16 * i
        )
    return count


@inner
def make_key(score: float, number: int) -> int:
    """An integer that sorts by score, then by number."""
    bits = float_bits(score + 0.0)  # -0.0 becomes 0.0
    return (bits ^ ((bits >> 31) & 0x7FFFFFFF)) << 32 | number


@inner
def key_score(key: int) -> float:
    return bits_float((key >> 32) ^ ((key >> 63) & 0x7FFFFFFF))


@inner
def sort_keys(source: int, count: int, target: int) -> None:
    keys, out = i64(source), i64(target)
    if count <= FEW_KEYS:
        padded = (count + 7) & ~7
        for i in range(count, padded):
            keys[i] = 2**63 - 1
        for i in range(count):
            out[i] = keys[0]  # a damaged file may repeat a key, which would leave a place unset
        for i in range(count):
            rank = 0
            for j in range(0, padded, 8):
                rank += count_ones(keys_below(source + 8 * j, keys[i]))
            out[rank] = keys[i]
        return
    start, end = count // 2, count
    while end > 0:  # heapsort: build the heap, then move its top out
        if start > 0:
            start -= 1
            key = keys[start]
        else:
            end -= 1
            out[end], key = keys[0], keys[end]
        at = start
        while 2 * at + 1 < end:
            child = 2 * at + 1
            child += (child + 1 < end) & (keys[child + 1] > keys[child])
            if keys[child] <= key:
                break
            keys[at] = keys[child]
            at = child
        keys[at] = key


@inner
def find(keys: int, count: int, key: int) -> int:
    """The position of a key among sorted int64s, or -1."""
    values, at = i64(keys), 0
    if count == 0:
        return -1
    while count > 1:
        half = count >> 1
        at += half * (values[at + half] <= key)
        count -= half
    return at if values[at] == key else -1
