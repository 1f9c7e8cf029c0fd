"""Every training path on a stand-in for a GPU, and what happens when that GPU fails."""

import numpy as np
import pytest
import torch
from fake_gpu import FakeGpu
from oracle import LONG, METRICS, assert_same, clustered, recall
from test_hashers import CASES, FEW, LABELS, QUICK, ROWS, fit
from torch import nn

from hashindex import Index
from hashindex.hashers import HNN, NDT, Autoencoder, Tree

TRAINED = [case for case in CASES if case != "lsh"]
WIDE = np.tile(ROWS, 33)


@pytest.fixture
def gpu(monkeypatch):
    with FakeGpu() as gpu:
        gpu.install(monkeypatch)
        yield gpu


def test_the_stand_in_refuses_what_a_gpu_does(gpu):
    on_gpu = torch.ones(3).to("cuda")
    with pytest.raises(AssertionError, match="mixed devices"):
        torch.add(on_gpu[1:], torch.ones(2))
    with pytest.raises(TypeError, match="array"):
        (on_gpu * 2).numpy()
    assert on_gpu.cpu().numpy().sum() == 3


@pytest.mark.parametrize("case", TRAINED)
def test_each_hasher_trains_on_the_gpu(gpu, case):
    codes = fit(case, device="cuda").transform(ROWS)
    assert gpu.uploads
    assert (codes == fit(case).transform(ROWS)).mean() > 0.9


@pytest.mark.parametrize(
    ("make", "rows", "labels"),
    [
        (lambda: HNN(3, 2, hidden=(), steps=8), ROWS, FEW),
        (lambda: HNN(3, criterion="variance", steps=4), ROWS, ROWS[:, :2]),
        (lambda: HNN(3, criterion="gini", batch_size=2, steps=4), ROWS, LABELS),
        (lambda: HNN(3, steps=2), WIDE, None),
        (
            lambda: Autoencoder(3, encoder=nn.Linear(16, 4), decoder=nn.Linear(4, 16), steps=4),
            ROWS,
            None,
        ),
        (lambda: HNN(40, steps=2, restarts=2, decorrelation=0.1), WIDE, None),
        (lambda: HNN(8, steps=2, class_weight="balanced"), ROWS, ROWS[:, :3] > 0),
        (
            lambda: Autoencoder(24, encoder=nn.Linear(16, 4), decoder=nn.Linear(4, 16), steps=4),
            ROWS,
            FEW,
        ),
        (lambda: NDT(3, training="greedy", steps=2), ROWS, LABELS),
        (lambda: Tree(3, augment=lambda batch: batch + 0.1, **QUICK), ROWS, LABELS),
    ],
)
def test_the_rarer_settings_train_on_the_gpu(gpu, make, rows, labels):
    assert len(np.unique(make().fit(rows, labels, device="cuda").transform(rows))) > 1
    assert gpu.uploads


@pytest.mark.parametrize("metric", METRICS if LONG else ["l2", "ip"])
def test_a_build_uploads_its_rows_once(gpu, metric):
    # Projected rows are 32 wide, so only the graph's rows and queries have this width.
    rows, queries = clustered(5500, 24), clustered(400, 24, seed=1)
    index = Index.build(rows, metric, device="cuda")
    assert recall(index.search(queries), rows, queries, metric) > 0.935
    assert gpu.calls["topk"] and gpu.calls["argmin"] and gpu.calls["embedding_bag"]
    sent = sum(shape[0] for shape in gpu.uploads if shape[1:] == (24,))
    queries_sent = 2 * (len(rows) - len(index._snapshot.held_out.values))  # for two graphs
    assert len(rows) <= sent <= len(rows) + queries_sent


@pytest.mark.parametrize("after", [0, 200])
@pytest.mark.parametrize("case", ["hnn", "pairs", "global", "tree"])
def test_only_auto_goes_on_without_a_gpu_that_fails(gpu, case, after, caplog):
    gpu.fails = lambda name, calls: calls.total() > after
    assert np.array_equal(fit(case, device="auto").probe(ROWS, 4), fit(case).probe(ROWS, 4))
    assert "the GPU is full" in caplog.text
    with pytest.raises(torch.OutOfMemoryError):
        fit(case, device="cuda")


def test_a_gpu_that_cannot_start_gives_the_cpus_index(gpu, monkeypatch):
    def refuse(*_):
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")

    monkeypatch.setattr(torch.cuda, "get_rng_state", refuse)
    gpu.fails = lambda name, calls: True
    rows, index = clustered(5500), Index(32)
    index.add(rows)
    expected = Index.build(rows[:0], device="cpu")
    expected.add(rows)
    assert_same(index.search(rows[:200]), expected.search(rows[:200]))


def test_a_build_survives_a_gpu_that_fills_up_in_the_graph(gpu):
    gpu.fails = lambda name, calls: calls["topk"] > 3
    rows, queries = clustered(5500), clustered(400, seed=1)
    assert recall(Index.build(rows).search(queries), rows, queries) > 0.935
    assert gpu.calls["topk"] > 3
