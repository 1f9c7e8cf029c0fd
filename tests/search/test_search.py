"""Searches against exact search in float64."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import METRICS, SCANNERS, assert_same, clustered, distances, recall

from hashindex import Index
from hashindex.hashers import HNN, LSH


@pytest.mark.parametrize("scanner", SCANNERS)
@pytest.mark.parametrize("metric", METRICS)
def test_recall_is_delivered(saved, rows, queries, metric, scanner):
    index = Index.open(saved(metric), scanner=scanner)
    for k in (1, 4, 10, 30, 100, 1500):
        for asked in (0.8, 0.95, 0.99):
            some = clustered(3000, seed=1) if k == 1 else queries[: 600 if k < 100 else 150]
            got = recall(index.search(some, k, recall=asked), rows, some, metric)
            assert got >= asked - (0.015 if k == 1 else 0.012), (k, asked)
    low, high = (index.evaluate(queries, recall=asked) for asked in (0.9, 0.99))
    assert low.recall < high.recall and low.rows_scanned < high.rows_scanned
    assert low.rows_scanned < min(high.rows_scanned, len(rows) / 8)


def test_recall_holds_deeper_than_the_calibration_went():
    rows, queries = clustered(40_000), clustered(60, seed=1)
    index, order = Index.build(rows), distances(rows, queries).argsort(axis=1)
    assert recall(index.search(queries, 4000), rows, queries) >= 0.94
    assert index.evaluate(queries, 4000, recall=0.8).rows_scanned < len(rows) / 2
    found = [
        np.isin(index.search(query, exclude=ranked[:2500], recall=0.9).ids, ranked[2500:2510])
        for query, ranked in zip(queries, order, strict=True)
    ]
    assert np.mean(found) >= 0.885


@pytest.mark.parametrize("metric", METRICS)
def test_full_recall_is_exact(saved, rows, queries, metric):
    index = Index.open(saved(metric))
    for k in (1, 10, 700):
        assert recall(index.search(queries[:50], k, recall=1), rows, queries[:50], metric) == 1


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    count=st.integers(1, 400),
    dim=st.integers(1, 200),
    k=st.integers(1, 450),
    metric=st.sampled_from(METRICS),
    stored=st.sampled_from(["float32", "float16", "uint8", "int8"]),
    scale=st.sampled_from([1e-15, 1, 1e12]),
)
def test_small_sets_are_exact(count, dim, k, metric, stored, scale):
    rng = np.random.default_rng([count, dim])
    rows = rng.normal(100 if stored == "uint8" else 0, 20, (count, dim)).clip(-120, 250)
    rows = rows.astype(stored).astype(np.float32) * (scale if stored == "float32" else 1)
    some = rows[: 3 if dim % 2 == count % 2 else 20]  # for many queries the rows are packed
    queries = some * 0.9 + 0.1 * rows.std() * rng.normal(size=some.shape).astype("f4")
    index = Index.build(rows, metric)
    found = index.search(queries, k)
    assert found.ids.shape == (len(queries), min(k, count))
    assert recall(found, rows, queries, metric) == 1
    np.testing.assert_array_equal(index.get(index.ids), rows)


@pytest.mark.parametrize("settings", [{}, {"hasher": "lsh"}, {"routing": "regions"}], ids=str)
def test_a_result_does_not_depend_on_batch_or_threads(saved, queries, settings):
    index = Index.open(saved(**settings))
    whole = index.search(queries, threads=1)
    assert_same(whole, index.search(queries, threads=3))
    np.testing.assert_array_equal(whole.ids[::-1], index.search(queries[::-1]).ids)
    for i in range(100):
        one = index.search(queries[i])
        np.testing.assert_array_equal(one.ids, whole.ids[i])
        np.testing.assert_array_equal(one.distances, whole.distances[i])


def test_the_scanners_agree_on_the_same_buckets(saved, queries):
    native, faiss = (Index.open(saved(), scanner=s).search(queries, probes=6) for s in SCANNERS)
    assert (native.ids[:, :, None] == faiss.ids[:, None]).any(axis=2).mean() > 0.97


@pytest.mark.parametrize("routing", ["learned", "regions"])
@pytest.mark.parametrize("hasher", ["hnn", "lsh", "autoencoder", "ndt", "tree"])
def test_every_hasher_under_each_routing(saved, rows, queries, hasher, routing):
    metric = METRICS[(len(hasher) + len(routing)) % 3]
    index = Index.open(saved(metric, hasher=hasher, routing=routing))
    assert recall(index.search(queries, recall=0.9), rows, queries, metric) >= 0.885
    np.testing.assert_array_equal(index.codes(), index.codes(rows))
    assert index.codes().dtype == np.uint64 and len(np.unique(index.codes())) > 8


def test_under_region_routing_a_bucket_is_a_region(rows):
    hasher = LSH(bits=6, tables=3)
    index = Index.build(rows, hasher=hasher)
    codes = index.codes()
    assert codes.shape == (len(rows), 3) and hasher.network is None
    for row in range(5):
        shared = np.flatnonzero((codes == codes[row]).any(axis=1))
        assert index.evaluate(rows[row], probes=1).rows_scanned == len(shared)
        nearest = shared[distances(rows[shared], rows[row])[0].argsort()[:10]]
        np.testing.assert_array_equal(index.search(rows[row], probes=1).ids, nearest)


def test_labels_shape_the_regions(rows, queries):
    def label(x):
        return (x[:, 0] > x[:, 1]).astype(int) + 2 * (x[:, 2] > x[:, 3])

    names = np.array(list("abcd"))[label(rows)]
    index = Index.build(rows[:3000], labels=names[:3000], hasher=HNN(bits=3))
    guided, exact = (index.search(queries, 20, **how).ids for how in ({"probes": 1}, {"recall": 1}))
    agree = [(label(rows)[ids] == label(queries)[:, None]).mean() for ids in (guided, exact)]
    assert agree[0] > agree[1] + 0.1


def test_more_probes_find_more(index, queries):
    few, many = (index.evaluate(queries, probes=count) for count in (1, 20))
    assert few.recall < many.recall and 10 * few.rows_scanned < many.rows_scanned
    assert index.evaluate(queries, probes=10**6).recall == 1


def test_evaluate_agrees_with_the_oracle(index, rows, queries):
    expected = recall(index.search(queries, recall=0.8), rows, queries)
    assert index.evaluate(queries, recall=0.8).recall == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("when", ["build", "tune"])
def test_a_query_sample_restores_the_recall(index, rows, when, tmp_path):
    unlike = np.random.default_rng(0).normal(size=(2000, 32)).astype(np.float32)
    if when == "build":
        index = Index.build(rows, queries=unlike[:1400])
    else:
        index.tune(unlike[:1400])
    index.save(tmp_path / "i")
    index = Index.open(tmp_path / "i")
    assert index.info()["calibration"]["tuned"]
    assert 0.89 <= recall(index.search(unlike[1400:], recall=0.9), rows, unlike[1400:]) < 0.94


def test_a_seed_gives_one_index(rows, queries):
    one, other = (Index.build(rows[:5000], seed=3, threads=1) for _ in range(2))
    assert_same(one.search(queries), other.search(queries))


@pytest.mark.parametrize("metric", METRICS)
def test_scores_are_similarities(metric):
    found = Index.build([[3, 4], [0, -2]], metric).search([0, 1])
    expected = {"l2": [-3, -(18**0.5)], "cosine": [0.8, -1], "ip": [4, -2]}[metric]
    np.testing.assert_allclose(found.scores, expected, atol=1e-6)


@pytest.mark.parametrize("storage", ["float16", "int8"])
@pytest.mark.parametrize("metric", METRICS)
def test_lossy_storage_keeps_the_recall_against_the_vectors_as_given(metric, storage):
    rows, queries = clustered(5500, 96), clustered(400, 96, seed=1)
    index = Index.build(rows, metric, storage=storage, recall=0.9)
    truth = distances(rows, queries, metric).argsort(axis=1)[:, :10]
    assert (index.search(queries).ids[:, :, None] == truth[:, None]).any(axis=2).mean() > 0.888
    assert index.info()["bytes"]["vectors"] < rows.nbytes * (0.31 if storage == "int8" else 0.51)
    stored = index.get(index.ids)
    assert np.abs(stored - rows).max() < 0.02
    assert recall(index.search(queries, recall=1), stored, queries, metric) == 1


def test_lossy_storage_refuses_a_recall_above_its_ceiling(rows):
    with pytest.raises(ValueError, match=r"int8 storage finds only 0\.9"):
        Index.build(rows[:2000], storage="int8", recall=0.9999)
    with pytest.raises(ValueError, match="row 0 is too large for float16"):
        Index.build([[1e5, 1]], storage="float16")


@pytest.mark.parametrize("metric", METRICS)
def test_within(saved, rows, queries, metric):
    index, table = Index.open(saved(metric)), distances(rows, queries[:100], metric)
    radius = np.quantile(table, 0.004)
    found = index.within(queries[:100], radius)
    assert all((table[i, pair.ids] <= radius + 1e-5).all() for i, pair in enumerate(found))
    assert sum(len(pair.ids) for pair in found) >= 0.94 * (table <= radius).sum()
    edge = index.search(queries[0], 5, recall=1)
    assert_same(index.within(queries[0], float(edge.distances[-1]), recall=1), edge)
    assert len(index.within(queries[0], np.inf).ids) == len(rows)


def test_ordering_a_batch_for_the_cache_changes_no_result(index, queries):
    assert len(queries) > len(index._snapshot.model.groups.spans)
    exclude = index.search(queries, 2).ids
    together = index.search(queries, exclude=exclude, threads=1)
    for query, own, *found in zip(queries, exclude, *together, strict=True):
        assert_same(index.search(query, exclude=own), type(together)(*found))
