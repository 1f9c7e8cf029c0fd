"""Retraining that is spread over changes, with the shortest slices that there can be."""

import copy
import multiprocessing

import numpy as np
import pytest
from oracle import clustered, recall
from threadpoolctl import threadpool_info

from hashindex import Index
from hashindex.core.sliced import Sliced, pause
from hashindex.maintenance import monitor, policy, training

ROWS = clustered(15_000)


@pytest.fixture(scope="module")
def nearly_outgrown():
    index = Index.build(ROWS[:5000], metadata=[{"n": n} for n in range(5000)])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(policy, "MAX_SLOWDOWN", 100)
        for start in range(5000, 12_400, 1850):
            index.add(ROWS[start : start + 1850])
    assert index._snapshot.full_training_rows == 5000
    return index


@pytest.fixture
def retraining(nearly_outgrown, monkeypatch):
    monkeypatch.setattr(policy, "SLICE_SECONDS", 1e-9)
    index = copy.copy(nearly_outgrown)
    index.add(ROWS[12_400:12_700])
    assert index._maintainer._work
    return index


@pytest.mark.parametrize("replayed_at_once", [4000, 60])
def test_changes_made_meanwhile_are_kept(retraining, queries, replayed_at_once, monkeypatch):
    monkeypatch.setattr(policy, "MAX_REPLAYED", replayed_at_once)
    caught_up, catch_up = [], policy._catch_up
    monkeypatch.setattr(policy, "_catch_up", lambda *a: caught_up.append(1) or catch_up(*a))
    index, stored, pools = retraining, dict(enumerate(ROWS[:12_700])), threadpool_info()
    for step in range(1000):
        if not index._maintainer._work:
            break
        assert threadpool_info() == pools
        index.update([step], [{"seen": step}])
        for name in (5000 + step, 20_000 + step):  # a replacement, and a new row
            stored.pop(name, None)
            stored[name] = ROWS[13_000 + step] + name / 1e5
            index.add(stored[name], name)
        index.remove([2000 + step])
        del stored[2000 + step]
    assert bool(caught_up) == (replayed_at_once == 60)
    assert step > 3 and index._snapshot.full_training_rows == 12_700
    assert index.ids.tolist() == list(stored)
    np.testing.assert_array_equal(index.get(index.ids), list(stored.values()))
    assert index.metadata(range(step)) == [{"n": n, "seen": n} for n in range(step)]
    everything = np.zeros((21_000, 32), np.float32)
    everything[index.ids] = list(stored.values())
    assert recall(index.search(queries), everything, queries, "l2", index.ids) >= 0.94


def test_a_run_of_large_changes_does_not_put_off_the_result(retraining, monkeypatch):
    monkeypatch.setattr(policy, "SLICE_SECONDS", 1e3)
    for _ in range(2):
        retraining.add(ROWS[7000:11_100], ids=range(7000, 11_100))
    assert retraining._snapshot.full_training_rows >= 12_700


def test_work_that_began_between_checks_is_finished_by_the_next_process(
    nearly_outgrown, monkeypatch
):
    monkeypatch.setattr(policy, "SLICE_SECONDS", 1e-9)
    index = copy.copy(nearly_outgrown)
    index.add(ROWS[12_400:12_510])
    assert index._maintainer._work and not monitor.is_due(index._snapshot)
    (reopened := copy.copy(index)).add(ROWS[-1])
    assert reopened._snapshot.full_training_rows == 12_511


def test_work_that_a_process_leaves_is_finished_by_the_next_change(retraining, tmp_path):
    retraining.save(tmp_path / "i")
    index = Index.open(tmp_path / "i")
    index.add(ROWS[-1])
    assert index._snapshot.full_training_rows == 12_701 and not index._maintainer._work


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_does_the_work_itself(retraining):
    def add():
        retraining.add(ROWS[-1])
        assert retraining._snapshot.full_training_rows == 12_701

    (child := multiprocessing.get_context("fork").Process(target=add, daemon=True)).start()
    child.join(60)
    assert child.exitcode == 0


def test_a_purge_ends_the_work_that_holds_the_erased_rows(retraining):
    thread = retraining._maintainer._work._thread
    retraining.remove([0])
    retraining.purge()
    thread.join(30)
    assert not thread.is_alive()
    retraining.add(ROWS[-1])
    assert retraining._snapshot.full_training_rows == len(retraining) and 0 not in retraining


@pytest.mark.parametrize("gone", [5000, 12_700])
def test_every_trained_row_may_go_meanwhile(retraining, gone):
    retraining.remove(range(gone))
    retraining.add(ROWS[-1])
    assert retraining.ids.tolist() == list(range(gone, 12_701))
    assert retraining.search(ROWS[-1], 1).ids[0] == 12_700


def test_a_failure_in_the_work_leaves_the_index_unchanged(retraining, monkeypatch):
    def fail(*_, **__):
        raise MemoryError

    monkeypatch.setattr(training.targets, "calibrate", fail)
    monkeypatch.setattr(policy, "SLICE_SECONDS", 1e3)
    with pytest.raises(MemoryError):
        retraining.add(ROWS[-1])
    assert retraining.ids.tolist() == list(range(12_700))


def test_sliced_work_runs_only_while_it_is_waited_for():
    done = []

    def work():
        for step in range(3):
            done.append(step)
            pause()
        return "result"

    sliced = Sliced(work)
    assert [(sliced.advance(0), len(done)) for _ in range(3)] == [(None, 1), (None, 2), (None, 3)]
    assert sliced.advance(0) == "result"
