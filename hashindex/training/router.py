"""Training the router: a linear softmax that predicts where a query's neighbours are stored.

Its gradients are derived by hand. Where there is a GPU, autograd refuses to run in the forked child
of a process that has used it, even on the CPU, and an index must still be able to grow there.
"""

import warnings

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hashindex.training.descent import Adam, as_tensor, draw_batches
from hashindex.training.device import run_on_device

BATCH = 4096
MIN_BATCHES = 10  # in an epoch: a few examples need no batch so large as to hold most of them
# These are the learning rates of the weights, the biases and temperature, and the shared metric.
# A faster one for the metric serves some sets better, but loses queries that lie far from the rows.
RATE, BIAS_RATE, SHARED_RATE = 0.07, 0.02, 1e-3
# Only so many leading dimensions are trained. A bucket has too few examples to fit more weights to,
# so the rest keep their values, apart from the temperature.
TRAINED_DIMS = 256


def _multiply_chosen(weights: Tensor, queries: Tensor, chosen: Tensor) -> Tensor:
    """Each query's inner product with only its `chosen` rows of the weights."""
    starts = torch.arange(len(chosen) + 1, device=chosen.device) * chosen.shape[1]
    with warnings.catch_warnings(action="ignore"):  # torch warns that sparse tensors are in beta.
        pattern = torch.sparse_csr_tensor(
            starts,
            chosen.ravel(),
            queries.new_zeros(chosen.numel()),
            (len(chosen), len(weights)),
            device=chosen.device,
            check_invariants=False,
        )
    return torch.sparse.sampled_addmm(pattern, queries, weights.T).values().view(chosen.shape)


def differentiate_layer(
    weights: Tensor, bias: Tensor, queries: Tensor, chosen: Tensor, hits: Tensor, rest: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the weights, of the bias, and of the log of a factor on `rest`, which the
    untrained dimensions add to each cost. The loss is the cross-entropy of a softmax over each
    query's `chosen` buckets against its neighbours in each, as a mean over neighbours.
    """
    flat = chosen.ravel()
    costs = _multiply_chosen(weights, queries, chosen) + bias.index_select(0, flat).view_as(chosen)
    expected = (-costs - rest).softmax(1) * hits.sum(1, keepdim=True)
    cost_grad = ((hits - expected) / hits.sum().clamp(min=1)).ravel()
    buckets, order = (flat.short() if len(weights) < 2**15 else flat.int()).sort(stable=True)
    starts = torch.searchsorted(buckets, torch.arange(len(weights), device=chosen.device))
    owners = torch.arange(len(chosen), device=chosen.device)[:, None].expand_as(chosen).ravel()
    owners, cost_grads = owners.index_select(0, order), cost_grad.index_select(0, order)
    by_bucket = functional.embedding_bag(
        owners, queries, starts, mode="sum", per_sample_weights=cost_grads
    )
    return (
        by_bucket,
        torch.zeros_like(bias).index_add_(0, flat, cost_grad),
        cost_grad @ rest.ravel(),
    )


class Correction:
    """The parameters learned on top of a fixed initial layer: a residual for each bucket, and a
    metric and an inverse temperature that all buckets share, and that every example trains.
    """

    def __init__(self, weights: Tensor, bias: Tensor) -> None:
        self.start, self.start_bias = weights, bias
        self.identity = torch.eye(weights.shape[1], dtype=weights.dtype, device=weights.device)
        self.residual, self.residual_bias, self.log_scale, self.shared = (
            torch.zeros_like(like, requires_grad=True)
            for like in (weights, bias, bias[0], self.identity)
        )

    def apply(self) -> tuple[Tensor, Tensor]:
        """The corrected weights and bias."""
        scale = self.log_scale.exp()
        weights = torch.addmm(self.residual, self.start, scale * (self.identity + self.shared))
        return weights, scale * self.start_bias + self.residual_bias

    def set_gradients(self, weight_grad: Tensor, bias_grad: Tensor, rest_grad: Tensor) -> None:
        """The chain rule through `apply`."""
        scale = self.log_scale.exp()
        self.residual.grad, self.residual_bias.grad = weight_grad, bias_grad
        self.shared.grad = shared_grad = scale * (self.start.T @ weight_grad)
        through_weights = (shared_grad * (self.identity + self.shared)).sum()
        self.log_scale.grad = through_weights + scale * (self.start_bias @ bias_grad) + rest_grad


def train_router(
    weights: np.ndarray,
    bias: np.ndarray,
    queries: np.ndarray,
    examples: tuple[np.ndarray, ...],
    steps: int,
    device: str,
    seed: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Fine-tune a layer whose cost for each bucket is `weights . query + bias`.

    An example is a row of `queries`, its likeliest buckets in ascending order, and the number of
    its neighbours in each of them.
    """

    size = min(BATCH, len(examples[0]) // MIN_BATCHES + 1)

    @torch.no_grad()
    def train(device: torch.device) -> tuple[np.ndarray, np.ndarray]:
        points, numbers, chosen, hits = map(as_tensor, (queries, *examples))
        cut, start = TRAINED_DIMS, as_tensor(weights).to(device)
        layer = Correction(start[:, :cut].contiguous(), as_tensor(bias).to(device))
        untrained, rest = start[:, cut:].contiguous(), torch.zeros(chosen.shape)
        for run in torch.arange(len(numbers)).split(BATCH) if untrained.numel() else ():
            asked = points[numbers[run], cut:], chosen[run].long()
            rest[run] = _multiply_chosen(untrained, *(t.to(device) for t in asked)).cpu()
        groups = [layer.residual], [layer.residual_bias, layer.log_scale], [layer.shared]
        rates = RATE, BIAS_RATE, SHARED_RATE
        optimisers = list(map(Adam, groups, rates, strict=True))
        for step, batch in zip(range(steps), draw_batches(len(numbers), size), strict=False):
            asked = points[:, :cut].index_select(0, numbers[batch]), chosen[batch].long()
            inputs = [t.to(device) for t in (*asked, hits[batch].float(), rest[batch])]
            inputs[-1] *= layer.log_scale.exp()
            layer.set_gradients(*differentiate_layer(*layer.apply(), *inputs))
            for adam, rate in zip(optimisers, rates, strict=True):
                adam.rate = rate * (1 - step / steps)
                adam.step()
        trained, trained_bias = layer.apply()
        trained = torch.cat([trained, layer.log_scale.exp() * untrained], 1)
        return trained.cpu().numpy(), trained_bias.cpu().numpy()

    return run_on_device(train, device, seed)
