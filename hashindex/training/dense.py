"""The neighbour graph and the codes as dense products, which a GPU does faster than the kernels."""

from collections.abc import Iterable

import numpy as np
import torch

from hashindex.training.descent import as_tensor
from hashindex.training.device import pick_device

QUERIES_A_PRODUCT = 2048


@torch.no_grad()
def nearest_rows(
    queries: np.ndarray,
    candidates: Iterable[tuple[np.ndarray, np.ndarray, np.ndarray]],
    k: int,
    device: str,
) -> np.ndarray:
    """For each query, the k rows of least `offset - vector . query`, or -1 where they run out.

    `candidates` streams (row numbers, vectors, offsets).
    """
    where = pick_device(device)
    asked = as_tensor(queries).to(where)
    costs = torch.full((len(queries), k), torch.inf, device=where)
    best = torch.full((len(queries), k), -1, device=where)
    for chunk in candidates:
        rows, vectors, offsets = (as_tensor(array).to(where) for array in chunk)
        for start in range(0, len(queries), QUERIES_A_PRODUCT):
            run = slice(start, start + QUERIES_A_PRODUCT)
            new = torch.addmm(offsets, asked[run], vectors.T, alpha=-1)
            new, places = new.topk(min(k, len(rows)), largest=False, sorted=False)
            costs[run], kept = torch.cat([costs[run], new], 1).topk(k, largest=False)
            best[run] = torch.cat([best[run], rows[places]], 1).gather(1, kept)
    return best.cpu().numpy()


@torch.no_grad()
def nearest_codewords(
    directions: np.ndarray, owners: np.ndarray, codewords: np.ndarray, device: str
) -> np.ndarray:
    """The codes of unit vectors. `owners` gives each dimension's part."""
    where = pick_device(device)
    points, parts, book = (as_tensor(a).to(where) for a in (directions, owners, codewords))
    errors = points.new_zeros(len(points), int(owners[-1]) + 1, 16)
    errors.index_add_(1, parts, (points[:, :, None] - book).square_())
    return errors.argmin(2).byte().cpu().numpy()
