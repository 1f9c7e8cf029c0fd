"""Training the router: a linear softmax that predicts where a query's neighbours are stored."""

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hashindex.training.descent import Adam, as_tensor, batches
from hashindex.training.device import pick_device, seeded

BATCH = 4096
RATE = 0.07
SHARED_RATE = 1e-3
PULL = 0.0


class _Products(torch.autograd.Function):
    """Each query's product with its own few rows of the weights, and nothing for the rest."""

    @staticmethod
    def forward(context: Any, weights: Tensor, queries: Tensor, chosen: Tensor) -> Tensor:
        context.save_for_backward(queries, chosen)
        context.buckets = len(weights)
        starts = torch.arange(len(chosen) + 1, device=chosen.device) * chosen.shape[1]
        with warnings.catch_warnings(action="ignore"):  # that sparse tensors are in beta
            pattern = torch.sparse_csr_tensor(
                starts,
                chosen.ravel(),
                queries.new_zeros(chosen.numel()),
                (len(chosen), len(weights)),
            )
        return torch.sparse.sampled_addmm(pattern, queries, weights.T).values().view(chosen.shape)

    @staticmethod
    def backward(context: Any, slopes: Tensor) -> tuple[Tensor, None, None]:
        queries, chosen = context.saved_tensors
        buckets, order = chosen.ravel().int().sort(stable=True)
        starts = torch.searchsorted(buckets, torch.arange(context.buckets, device=chosen.device))
        weights = slopes.ravel()[order]
        sums = functional.embedding_bag(
            order // chosen.shape[1], queries, starts, mode="sum", per_sample_weights=weights
        )
        return sums, None, None


def router_loss(
    weights: Tensor, bias: Tensor, queries: Tensor, chosen: Tensor, hits: Tensor
) -> Tensor:
    """Cross-entropy, over each query's `chosen` buckets, against its neighbours in each."""
    costs = _Products.apply(weights, queries, chosen) + bias.index_select(0, chosen.ravel()).view(
        chosen.shape
    )
    return -((-costs).log_softmax(1) * hits).sum() / hits.sum().clamp(min=1)


def train_router(
    weights: np.ndarray,
    bias: np.ndarray,
    queries: np.ndarray,
    examples: tuple[np.ndarray, ...],
    steps: int,
    device: str,
    seed: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Improve on costs `weights . query + bias`.

    An example is a row of `queries`, its likeliest buckets in rising order, and the number of
    its neighbours that each would find.
    """
    where = pick_device(device)
    points = as_tensor(queries)
    numbers, chosen, hits = map(as_tensor, examples)
    with seeded(seed, where):
        start, start_bias = as_tensor(weights).to(where), as_tensor(bias).to(where)
        own, own_bias, log_sharpness, shared = (
            torch.zeros(shape, device=where, requires_grad=True)
            for shape in (start.shape, start_bias.shape, (), (start.shape[1],) * 2)
        )
        identity = torch.eye(start.shape[1], device=where)

        def layer() -> tuple[Tensor, Tensor]:
            # What all buckets share, a metric and a temperature, is learned from every example.
            sharpness = log_sharpness.exp()
            metric = sharpness * (identity + shared)
            return torch.addmm(own, start, metric), sharpness * start_bias + own_bias

        rates = [([own], RATE), ([own_bias, log_sharpness], 0.02), ([shared], SHARED_RATE)]
        adams = [
            (Adam(parameters, rate, PULL if rate == RATE else 0), rate)
            for parameters, rate in rates
        ]
        for step, batch in zip(range(steps), batches(len(numbers), BATCH), strict=False):
            given = points[numbers[batch]], chosen[batch].long(), hits[batch].float()
            router_loss(*layer(), *(tensor.to(where) for tensor in given)).backward()
            for adam, rate in adams:
                adam.rate = rate * (1 - step / steps)
                adam.step()
        trained, trained_bias = (tensor.detach().cpu().numpy() for tensor in layer())
    return trained, trained_bias
