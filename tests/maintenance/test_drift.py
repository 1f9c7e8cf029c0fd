"""Rows of new kinds, which maintenance gives buckets of their own."""

import copy
from itertools import pairwise

import numpy as np
import pytest
from oracle import METRICS, assert_same, clustered, distances, recall

from hashindex import Index
from hashindex.building.distance_router import _fit_weights
from hashindex.building.soar import MAX_BUCKETS, MEAN_BUCKETS, spill
from hashindex.maintenance import extend, policy
from hashindex.state.operating_points import as_plan


@pytest.fixture
def extensions(monkeypatch):
    """The snapshots before and after each one."""
    seen, extended = [], extend.add_buckets

    def noting(before, *rest):
        seen.append((before, extended(before, *rest)))
        return seen[-1][1]

    monkeypatch.setattr(extend, "add_buckets", noting)
    return seen


def by_topic(count, seed):
    rows = clustered(count, seed=seed)
    topics = distances(clustered(12, seed=5), rows).argmin(axis=1)
    return rows[topics.argsort(kind="stable")], np.sort(topics)


@pytest.mark.parametrize(
    ("metric", "settings", "removing"),
    [
        ("cosine", {"storage": "int8"}, True),
        ("ip", {}, True),
        ("l2", {"scanner": "faiss"}, False),
    ],
)
def test_new_kinds_of_row_get_buckets_and_keep_the_recall(
    metric, settings, removing, extensions, tmp_path, monkeypatch
):
    monkeypatch.setattr(policy, "MAX_SLOWDOWN", 1.2)  # these few rows slow a search little
    (rows, topics), (queries, query_topics) = by_topic(16_000, 0), by_topic(900, 1)
    index, live, checked = Index.build(rows[:100], metric, **settings), np.ones(len(rows), bool), 0
    for start, end in pairwise([100, *range(1000, len(rows) + 1, 1000)]):
        index.add(rows[start:end])
        if removing:
            index.remove(gone := np.arange(end // 1000, end, 97))
            live[gone] = False
        if checked == (checked := len(extensions)):
            continue
        assert index.ids.tolist() == np.flatnonzero(live[:end]).tolist()
        stored, asked = rows[:end].copy(), queries[query_topics < topics[end - 1]]
        stored[index.ids] = index.get(index.ids)
        assert np.abs(stored - rows[:end]).max() < (0.02 if "storage" in settings else 1e-9)
        for k in (10, 50, 300):
            assert recall(index.search(asked, k), stored, asked, metric, index.ids) >= 0.935
        index.save(tmp_path / "i")
        before, index = index, Index.open(tmp_path / "i", scanner=settings.get("scanner", "auto"))
        assert_same(before.search(asked), index.search(asked))
    assert extensions
    for before, after in extensions:
        assert after.model.buckets > before.model.buckets
        if before.segments[0].live:  # or else it may have been joined with the new rows
            assert after.segments[0].buckets.blocks is before.segments[0].buckets.blocks
        elif not removing:
            assert len(after.segments) <= 2
        assert after.are_live(after.held_out.values).all()


def test_more_rows_of_the_same_kind_get_no_new_buckets(extensions):
    index = Index(32)
    for batch in np.split(clustered(17_000), 17):
        index.add(batch)
    assert index._snapshot.model.router.by_distance and not extensions


def test_a_few_long_rows_that_most_queries_want_are_found():
    queries, rows = np.split(np.random.default_rng(0).normal(size=(6340, 24)).astype("f4"), [300])
    rows[6000:6004] *= 10
    index = Index.build(rows[:6000], "ip")
    index.add(rows[6000:])
    for built in (index, Index.build(rows, "ip")):
        for k in (1, 10):
            assert recall(built.search(queries, k), rows, queries, "ip") >= 0.93


@pytest.mark.parametrize("metric", METRICS)
def test_the_monitor_keeps_its_true_neighbours_current(saved, rows, metric):
    index, more = Index.open(saved(metric)), clustered(1000, seed=3)
    for batch in np.split(more, 20):
        index.add(batch)
    monitor = index._maintainer._monitor
    truth = monitor.find_truth(index._snapshot)
    assert monitor._drawn_from < len(index) - 500  # so the rest were merged in
    true = distances(np.vstack([rows, more]), truth.queries, metric)
    true[np.arange(len(true)), truth.own] = np.inf
    np.testing.assert_allclose(truth.distances, np.sort(true)[:, :10], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("metric", ["l2", "cosine"])
def test_a_row_unlike_all_the_others_finds_itself(metric):
    rng = np.random.default_rng(0)
    index = Index.build(clustered(5)[rng.integers(5, size=6000)], metric)
    strange = rng.normal(size=(40, 32))
    assert index.add(strange).tolist() == index.search(strange, 1).ids[:, 0].tolist()


def test_added_rows_get_distinct_buckets_and_few_copies(index, queries):
    model = index._snapshot.model
    stored = spill(model, model.projection.project(queries), threads=1)
    assert stored.shape == (len(queries), MAX_BUCKETS) and (stored[:, 0] >= 0).all()
    assert all(len({*row[row >= 0]}) == (row >= 0).sum() for row in stored)
    assert (stored >= 0).sum(axis=1).mean() == pytest.approx(MEAN_BUCKETS, abs=0.01)


def test_the_plain_router_recovers_the_weights_of_a_softmax():
    rng, true = np.random.default_rng(0), np.array([1.5, -0.5, 0.2])
    features, log_sizes = rng.normal(size=(50, 20, 3)), rng.normal(size=(50, 20))
    hits = np.exp(log_sizes - features @ true)
    hits /= hits.sum(axis=1, keepdims=True)
    for start in ([1.0, 0, 0], [-9.0, 9, 9]):
        fitted = _fit_weights(features, log_sizes, hits, np.array(start))
        np.testing.assert_allclose(fitted, true, atol=0.05)


def test_a_few_rows_of_a_wholly_new_kind_get_buckets_before_the_next_check(saved, rows):
    index, strange = Index.open(saved("ip")), clustered(900, seed=3)[:, ::-1]
    for batch in np.split(strange[:600], 6):
        index.add(batch)
    stored = np.concatenate([rows, strange[:600]])
    assert index._snapshot.trained_rows > len(rows)
    assert recall(index.search(strange[600:]), stored, strange[600:], "ip") >= 0.75
    assert recall(index.search(stored[::20] + 0.05), stored, stored[::20] + 0.05, "ip") >= 0.935


@pytest.mark.parametrize("metric", METRICS)
def test_a_query_further_out_than_any_in_calibration_is_searched_for_harder(saved, rows, metric):
    index, rng = Index.open(saved(metric)), np.random.default_rng(0)
    queries = rng.normal(size=(300, 32)) / np.sqrt(np.linalg.eigvalsh(np.cov(rows.T)))
    queries = 0.3 * queries @ np.linalg.eigh(np.cov(rows.T))[1].T + rows.mean(axis=0)
    nearest = distances(rows, queries, metric).min(axis=1)
    nearest /= np.linalg.norm(queries, axis=1) if metric == "ip" else 1
    out = queries[nearest > as_plan(index._searcher.calibration.find_point(10, 0.95)).ood_radius]
    assert len(out) > 100 and recall(index.search(out), rows, out, metric) >= 0.935


def test_an_index_of_near_duplicates_passes_its_checks():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(1260, 16)).repeat(5, axis=0) + 0.01 * rng.normal(size=(6300, 16))
    index = Index.build(rows[:6000])
    model = index._snapshot.model
    for batch in np.split(rows[6000:], 2):
        index.add(batch)
        assert index._snapshot.changes_checked == index._snapshot.changes > 0
    assert index._snapshot.model is model


def test_one_unlucky_new_row_does_not_bring_a_retraining():
    rng = np.random.default_rng(0)
    built = Index.build(rng.normal(size=(12_000, 16)))
    for row in rng.normal(size=(12, 16)):
        index = copy.copy(built)
        index.add(row)
        index.remove(range(250))
        assert index._snapshot.changes_checked == 251
        assert index._snapshot.model is built._snapshot.model
