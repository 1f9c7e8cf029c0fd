"""From a layer's outputs to region codes, and to the next likeliest regions."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from hashindex.hashers.checks import whole


def probe_bits(logits: np.ndarray, count: int, power: int = 1) -> np.ndarray:
    """Codes (rows, tables, count) by the sum of |logit| ** power over the bits flipped.

    With a power of 1 this is the order of probability under independent sigmoids.
    """
    whole("count", count, 1)
    bits = logits.shape[-1]
    own = (logits > 0) @ (np.uint64(1) << np.arange(bits, dtype=np.uint64))
    if count == 1:
        return own[..., None]
    costs = np.abs(logits.reshape(-1, bits), dtype=np.float64) ** power
    order = np.argsort(costs, axis=1, kind="stable")
    codes = np.empty((len(costs), min(count, 1 << bits)), np.uint64)
    _compiled()(own.ravel(), costs, order, codes)
    return codes.reshape(*own.shape, codes.shape[1])


@functools.cache
def _compiled() -> Any:
    from hashindex.scan.compiling import jit

    return jit(_cheapest_flips)


def _cheapest_flips(own: np.ndarray, costs: np.ndarray, order: np.ndarray, out: np.ndarray) -> None:
    """Admit one bit at a time, cheapest first, merging the list so far with its flipped twin."""
    count = out.shape[1]
    totals, merged_totals = np.empty(count), np.empty(count)
    codes, merged_codes = np.empty(count, np.uint64), np.empty(count, np.uint64)
    for row in range(len(own)):
        totals[0], codes[0], length = 0.0, own[row], 1
        for bit in order[row]:
            cost, mask = costs[row, bit], np.uint64(1) << np.uint64(bit)
            if length == count and cost >= totals[count - 1]:
                break
            kept = flipped = 0
            grown = min(count, 2 * length)
            for place in range(grown):
                if kept < length and not totals[flipped] + cost < totals[kept]:
                    merged_totals[place], merged_codes[place] = totals[kept], codes[kept]
                    kept += 1
                else:
                    merged_totals[place] = totals[flipped] + cost
                    merged_codes[place] = codes[flipped] ^ mask
                    flipped += 1
            totals, merged_totals = merged_totals, totals
            codes, merged_codes = merged_codes, codes
            length = grown
        for place in range(count):
            out[row, place] = codes[place]


def probe_scores(
    rows: np.ndarray,
    own: np.ndarray,
    score: Callable[[np.ndarray], np.ndarray],
    codes: np.ndarray,
    count: int,
) -> np.ndarray:
    """Each row's own region, then the rest from the highest `score`: (rows, 1, count).

    `own` and the columns of `score(rows)` are positions in `codes`.
    """
    whole("count", count, 1)
    if count == 1:
        return codes[own][:, None, None]
    found = np.empty((len(rows), 1, min(count, len(codes))), np.uint64)
    chunk = max(1, (1 << 17) // len(codes))
    for start in range(0, len(rows), chunk):
        part = slice(start, start + chunk)
        costs = np.nan_to_num(-score(rows[part]))
        costs[np.arange(len(costs)), own[part]] = -np.inf
        found[part, 0] = codes[np.argsort(costs, axis=1, kind="stable")[:, :count]]
    return found
