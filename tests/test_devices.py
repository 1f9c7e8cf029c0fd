"""The steps that a GPU takes over. They run on torch's CPU too, where there is no GPU."""

import numpy as np
import pytest
import torch
from oracle import METRICS, clustered, distances, recall

from hashindex import Index
from hashindex.building.encode import nearest_codewords, train_codebook
from hashindex.building.options import Options
from hashindex.training.dense import nearest_rows
from hashindex.training.router import router_loss

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])


@on_each_device
def test_streamed_neighbours_are_exact(rows, queries, device):
    runs = np.array_split(np.arange(len(rows)), [5, 4000])
    chunks = ((run, rows[run], (rows[run] ** 2).sum(1) / 2) for run in runs)
    truth = distances(rows, queries[:50]).argsort(axis=1)[:, :8]
    assert (nearest_rows(queries[:50], chunks, 8, device) == truth).mean() > 0.99


@on_each_device
def test_torch_picks_the_kernels_codewords(rows, device):
    codebook = train_codebook(rows[:2000], rows[:2000], 16, np.random.default_rng(0))
    some = rows[2000:3000].copy()
    assert (
        nearest_codewords(codebook, some, device) == nearest_codewords(codebook, some)
    ).mean() > 0.999


@on_each_device
def test_the_routers_sparse_loss_is_the_dense_one(device):
    torch.manual_seed(0)
    weights, bias, points = (
        torch.randn(shape, dtype=torch.float64, device=device) for shape in ((9, 4), (9,), (6, 4))
    )
    chosen = torch.rand(6, 8, device=device).topk(3).indices.sort().values
    hits = torch.randint(3, (6, 3), device=device).double()
    dense = (
        -((-(points @ weights.T + bias)).gather(1, chosen).log_softmax(1) * hits).sum() / hits.sum()
    )
    torch.testing.assert_close(router_loss(weights, bias, points, chosen, hits), dense)
    leaves = weights.requires_grad_(), bias.requires_grad_()
    assert torch.autograd.gradcheck(
        lambda *leaves: router_loss(*leaves, points, chosen, hits), leaves, nondet_tol=1e-9
    )


@on_each_device
@pytest.mark.parametrize("metric", METRICS)
def test_a_build_by_way_of_the_dense_steps(metric, device, monkeypatch):
    monkeypatch.setattr(Options, "gpu", device)
    rows, queries = clustered(5500), clustered(400, seed=1)
    index = Index.build(rows, metric, device=device)
    assert recall(index.search(queries), rows, queries, metric) > 0.935
    assert index.evaluate(queries).rows_scanned < len(rows) / 5
