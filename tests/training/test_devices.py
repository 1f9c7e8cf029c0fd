"""The steps that a GPU takes over. They run on torch's CPU too, where there is no GPU."""

import numpy as np
import pytest
import torch
from oracle import METRICS, clustered, distances, recall

from hashindex import Index
from hashindex.building.encode import nearest_codewords, train_codebook
from hashindex.hashers import HNN, LSH, Autoencoder
from hashindex.training.dense import DeviceRows
from hashindex.training.router import Correction, differentiate_layer

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])


@on_each_device
def test_dense_neighbours_are_exact(rows, queries, device):
    uploaded = DeviceRows(np.array_split(rows, [5, 4000]), rows.shape, True, device)
    odd = np.arange(1, len(rows), 2)
    truth = odd[distances(rows[odd], queries[:50]).argsort(axis=1)[:, :8]]
    assert (uploaded.search(queries[:50], odd, 8) == truth).mean() > 0.99
    assert (uploaded.search(queries[:50], odd[:3], 8)[:, 3:] == -1).all()


@on_each_device
def test_torch_picks_the_kernels_codewords(rows, device):
    codebook = train_codebook(rows[:2000], rows[:2000], 16, np.random.default_rng(0))
    some = rows[2000:3000].copy()
    assert (
        nearest_codewords(codebook, some, device) == nearest_codewords(codebook, some)
    ).mean() > 0.999


@on_each_device
def test_the_routers_gradients_are_those_of_the_dense_loss(device):
    torch.manual_seed(0)
    weights, bias, points = (
        torch.randn(shape, dtype=torch.float64, device=device) for shape in ((9, 4), (9,), (6, 4))
    )
    chosen = torch.rand(6, 8, device=device).topk(3).indices.sort().values
    hits = torch.randint(3, (6, 3), device=device).double()
    layer = Correction(weights, bias)
    leaves = layer.residual, layer.residual_bias, layer.log_scale, layer.shared
    for leaf in leaves:
        leaf.data.normal_(std=0.3)
    weights, bias = layer.apply()
    rest = layer.log_scale.exp() * torch.randn_like(hits)
    logs = (-(points @ weights.T + bias).gather(1, chosen) - rest).log_softmax(1)
    expected = torch.autograd.grad(-(logs * hits).sum() / hits.sum(), leaves)
    with torch.no_grad():
        layer.set_gradients(*differentiate_layer(weights, bias, points, chosen, hits, rest))
    torch.testing.assert_close([leaf.grad for leaf in leaves], list(expected))


@on_each_device
@pytest.mark.parametrize("metric", METRICS)
def test_a_build_by_way_of_the_dense_steps(metric, device, monkeypatch):
    monkeypatch.setattr("hashindex.building.router.try_gpu", lambda work, _: work(device))
    rows, queries = clustered(5500), clustered(400, seed=1)
    index = Index.build(rows, metric, device=device)
    assert recall(index.search(queries), rows, queries, metric) > 0.935
    assert index.evaluate(queries).rows_scanned < len(rows) / 5


def find_nearest_codes(hasher, rows, queries, count):
    differences = hasher.encode(queries)[:, None] ^ hasher.encode(rows)
    return np.bitwise_count(differences).sum(-1).argsort(axis=1, kind="stable")[:, :count]


@on_each_device
@pytest.mark.parametrize(("kind", "bits"), [(HNN, 32), (Autoencoder, 24)])
def test_long_codes_keep_neighbours(kind, bits, device):
    rows, queries = clustered(2000, 4), clustered(200, 4, seed=1)
    true = distances(rows, queries).argsort(axis=1)[:, None, :10]
    learned, random = (
        (find_nearest_codes(hasher.fit(rows, device=device), rows, queries, 30)[..., None] == true)
        for hasher in (kind(bits, steps=60, batch_size=128), LSH(bits))
    )
    assert learned.sum() > 1.1 * random.sum()


@on_each_device
@pytest.mark.parametrize("known", [2000, 400])
def test_long_codes_keep_classes(known, device):
    rows, queries = clustered(2000), clustered(200, seed=1)
    labels = np.where(np.arange(2000) < known, rows[:, 0] > 0, -1)
    hasher = HNN(32, hidden=32, steps=60, batch_size=128).fit(rows, labels, device=device)
    nearest = rows[find_nearest_codes(hasher, rows, queries, 10)]
    assert ((nearest[..., 0] > 0) == (queries[:, :1] > 0)).mean() > 0.9
