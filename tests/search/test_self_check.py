"""Queries unlike most: with poor estimates, or far from the buckets that they probe."""

import copy
import pickle

import numpy as np
import pytest
from oracle import SCANNERS, clustered, distances, recall

from hashindex import Index, Neighbours
from hashindex.building import knn_graph
from hashindex.building.encode import nearest_codewords, train_codebook
from hashindex.calibration.ground_truth import GroundTruth
from hashindex.core.vectors import normalize
from hashindex.kernels.records import Plan
from hashindex.search.scanners.native import SearchStats


def kind(seed, rank):
    rng = np.random.default_rng(seed)
    centre, basis = rng.normal(size=96), rng.normal(size=(rank, 96)) / rank**0.5
    return lambda n: np.float32(
        centre + rng.normal(size=(n, rank)) @ basis + 0.05 * rng.normal(size=(n, 96))
    )


@pytest.fixture(scope="module", params=["cosine", "l2"])
def mixed(request, tmp_path_factory):
    """The path of an index in which 3% of the rows are rare, its rows, and their two kinds."""
    usual, rare = kind(1, 10), kind(2, 40)
    rows, path = np.vstack([usual(11_640), rare(360)]), tmp_path_factory.mktemp("mixed") / "i.hix"
    Index.build(rows, request.param).save(path)
    return path, rows, usual, rare


@pytest.mark.parametrize("scanner", SCANNERS)
@pytest.mark.parametrize("k", [1, 10, 100])
def test_a_minority_gets_its_recall(mixed, scanner, k):
    path, rows, _, rare = mixed
    index, queries = Index.open(path, scanner=scanner), rare(400)
    least = 0.87 if k == 1 else 0.92  # one neighbour a query gives a noisy mean
    assert recall(index.search(queries, k), rows, queries, index.metric) > least


def test_the_majority_does_not_pay_for_it(mixed):
    path, _, usual, rare = mixed
    index = Index.open(path, scanner="native")
    assert index.evaluate(usual(300)).rows_reranked < index.evaluate(rare(300)).rows_reranked / 3


def test_a_kind_with_fewer_rows_than_k_gets_its_recall_from_a_shifted_threshold():
    usual, rare = kind(1, 10), kind(2, 4)
    rows, queries = np.vstack([usual(8000), rare(60)]), rare(200)
    index = Index.build(rows, "cosine", scanner="native")
    assert recall(index.search(queries, 100), rows, queries, "cosine") > 0.92
    shifts = index._searcher.calibration.get_shifts(100)
    assert np.median(shifts) == 0 < shifts[index._snapshot.some_bucket()[8000:]].min()


def test_shifts_cost_little_where_the_last_neighbours_are_scattered():
    rng = np.random.default_rng(0)
    rows = clustered(8000, 64)
    rows[::12] = 3 * rng.normal(size=rows[::12].shape)  # their neighbours could be anywhere
    index = Index.build(rows, "cosine", scanner="native")
    shifted = index.evaluate(rows[:600] + 0.01, recall=0.9).rows_scanned
    calibration = copy.replace(index._searcher.calibration, shifts=None)
    index._publish(copy.replace(index._snapshot, calibrations={"native": calibration}))
    assert shifted < 1.5 * index.evaluate(rows[:600] + 0.01, recall=0.9).rows_scanned


def test_a_filtered_minority_gets_its_recall(mixed):
    path, rows, _, rare = mixed
    index, queries, allowed = Index.open(path), rare(200), np.flatnonzero(np.arange(12_000) % 4)
    assert recall(index.search(queries, allow=allowed), rows, queries, index.metric, allowed) > 0.92


def test_a_kind_that_was_added_gets_its_recall(mixed):
    path, rows, _, _ = mixed
    index, new = Index.open(path), kind(3, 10)
    added, queries = new(400), new(300)
    for batch in np.split(added, 8):
        index.add(batch)
    rows = np.vstack([rows, added])
    assert recall(index.search(queries), rows, queries, index.metric) > 0.9


def test_evaluate_shows_a_kind_that_the_mean_hides(mixed):
    path, rows, _, rare = mixed
    # One probe finds a stored row itself, but often not the nearest row to a new query.
    index, queries = Index.open(path), np.vstack([rows[:1800], rare(200)])
    result = index.evaluate(queries, 1, probes=1)
    nearest = distances(rows, queries, index.metric).argmin(axis=1)
    found = index.search(queries, 1, probes=1).ids[:, 0] == nearest
    assert result.share_poor == pytest.approx(1 - found.mean())
    assert result.worst_kind < found[1800:].mean() + 0.02 < result.recall - 0.1
    assert len(result) == 3
    assert repr(pickle.loads(pickle.dumps(result))) == repr(copy.copy(result)) == repr(result)
    assert "worst_kind" in repr(result)


@pytest.mark.parametrize("scanner", SCANNERS)
@pytest.mark.parametrize("metric", ["l2", "cosine"])
def test_queries_far_from_their_buckets_probe_more_but_not_everything(saved, rows, metric, scanner):
    a, b, c = np.split(clustered(1200, seed=2), 3)
    index = Index.open(saved(metric), scanner=scanner)
    usual = index.evaluate(a).rows_scanned
    for queries in (a + b - c, a * (np.arange(32) < 16)):
        assert recall(index.search(queries), rows, queries, metric) > 0.93
        cost = index.evaluate(queries)
        assert cost.rows_scanned > 1.3 * usual and cost.rows_reranked < len(rows) / 50


@pytest.fixture(scope="module")
def on_a_sphere(rows):
    return Index.build(normalize(rows)), normalize(rows)


def test_a_short_query_is_routed_as_one_of_the_rows_length(on_a_sphere, queries):
    index, rows = on_a_sphere
    means = normalize(queries).reshape(-1, 4, 32).mean(axis=1)
    scanner, plan = index._searcher.scanner, index._snapshot.model.by_count(1)
    short, full = (scanner.route(q, 1, plan, False)[0] for q in (means / 3, normalize(means)))
    assert (short == full).mean() > 0.95
    assert recall(index.search(means / 3), rows, means / 3) > 0.93


def test_short_rows_that_are_added_are_found(on_a_sphere, queries):
    index, short = copy.copy(on_a_sphere[0]), 0.4 * normalize(queries[:100])
    ids = index.add(np.vstack([short, np.zeros(32)]))
    assert index._snapshot.segments[-1].buckets
    assert (index.search(index.get(ids), 1).ids[:, 0] == ids).all()


def test_a_route_is_extended_while_its_later_buckets_hold_the_candidates(index, rows, queries):
    queries = queries.reshape(-1, 4, 32).mean(axis=1)  # they lie between the clusters

    def search(share):
        stats, plan = SearchStats(), Plan(probes=4, groups=2, max_late_share=share)
        found = Neighbours(*index._searcher.scanner.search(queries, 10, plan, stats=stats))
        return recall(found, rows, queries), stats.scanned / len(queries)

    (unchecked, _), (checked, scanned) = search(1.0), search(0.1)
    assert 1 - checked < (1 - unchecked) / 2 and scanned < len(rows) / 2


def test_nn_descent_completes_a_rough_graph(index, rows, monkeypatch):
    scanner, own = index._searcher.scanner, np.arange(len(rows))
    nearest = distances(rows, rows[:300]).argsort(axis=1)[:, :16]
    rough = Plan(probes=1, checks_depth=False)
    monkeypatch.setattr(knn_graph.ParameterSweep, "find_affordable", lambda *_: rough)
    truth = GroundTruth(rows[:300], None, nearest, np.zeros(nearest.shape, np.float32))
    graph, again = (
        knn_graph.find_neighbours(scanner, lambda: np.split(rows, 3), own, truth, threads)
        for threads in (1, 2)
    )
    np.testing.assert_array_equal(graph, again)
    searched = scanner.search(rows[:300], 16, rough)[0]
    before, after = ((g[:300, :, None] == nearest[:, None]).sum() / 4800 for g in (searched, graph))
    assert 1 - after < (1 - before) / 4


def test_a_codes_gain_follows_from_its_error():
    rng = np.random.default_rng(0)
    residuals, queries = (normalize(rng.normal(size=(n, 64)).astype("f4")) for n in (3000, 256))
    codebook = train_codebook(residuals, queries, 32, rng)
    codes = nearest_codewords(codebook, residuals)[:, codebook.subspaces]
    products = (codebook.codewords[np.arange(64), codes] * residuals).sum(axis=1)
    assert codebook.gain == pytest.approx(products.mean(), abs=0.02)
