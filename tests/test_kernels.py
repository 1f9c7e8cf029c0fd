"""The vector operations and kernels against NumPy. These need only Numba, so they run anywhere."""

from pathlib import Path

import numba
import numpy as np
import pytest
from oracle import METRICS, assert_same, clustered, recall

from hashindex import Index
from hashindex.building.encode import make_blocks, nearest_codewords
from hashindex.model import Codebook
from hashindex.scan import blocks, records, select, simd, tables
from hashindex.scan.work import Work
from hashindex.storage.memory import own_copy

at = records.address


def view(work, name, dtype, count):
    start = work.state[name].item() - at(work.memory)
    return work.memory[start:].view(dtype)[:count]


@numba.njit
def apply_table(work, table, size, width, count, query):
    work = records.as_work(work)
    step = tables.quantise(query, width, work.shorts, True)
    tables.products(work, table, size, width, work.counting, count, work.shorts)
    tables.affine(work, count, step, work.costs, 0.0)


@pytest.mark.parametrize("width", [1, 16, 63, 64, 65, 300, 5000])
def test_a_table_times_a_query(width):
    rng, work = np.random.default_rng(width), Work(width, 4096, 1)
    weights, bias = rng.normal(size=(37, width)).astype("f4"), rng.normal(size=37)
    weights[:2] = [[1], [-1]]  # with the second query, the largest sums that there can be
    table = tables.make_table(weights, bias)
    for query in (rng.normal(size=width), np.ones(width)):
        padded = own_copy(np.pad(query, (0, 16)), np.float32)
        apply_table(work.address, at(table), table.shape[1], width, 37, at(padded))
        expected = tables.weights(table, width) @ query + bias
        np.testing.assert_allclose(
            view(work, "costs", "f4", 37), expected, rtol=1e-4, atol=3e-3 * width**0.5
        )


@numba.njit
def scan_list(work, model, span, codes, parts):
    work = records.as_work(work)
    blocks.make_tables(work, records.as_model(model))
    blocks.scan(work, codes, parts, 0, blocks.queue(work, 0, span, 1.5, 0.0))


@pytest.mark.parametrize("parts", [8, 24, 256])
def test_scanned_scores_are_those_of_the_codewords(parts):
    rng, width, count, work = np.random.default_rng(parts), 2 * parts, 41, Work(8, 4096, 1)
    words = own_copy(rng.normal(size=(width, 16)) / width**0.5, np.float32)
    codebook = Codebook(np.arange(0, width + 1, 2, dtype=np.int32), words)
    targets, anchors = rng.normal(size=(2, count, width)).astype("f4")
    offsets, query = rng.normal(size=count), rng.normal(size=width)
    codes = nearest_codewords(codebook, targets)
    gaps = (targets / np.linalg.norm(targets, axis=1, keepdims=True))[:, :, None] - words
    assert (codes == (gaps**2).reshape(count, parts, 2, 16).sum(2).argmin(2)).mean() > 0.999

    lists = make_blocks(
        codebook, np.zeros(count, int), np.arange(count), 1, lambda *_: (targets, offsets, anchors)
    )
    model = records.fill(records.MODEL, parts=parts, bounds=codebook.bounds, codewords=words)
    view(work, "projected", "f4", width)[:] = query
    scan_list(work.address, at(model), at(lists.spans), at(lists.blocks), parts)
    coded = words[np.arange(width), codes.repeat(2, axis=1)]
    coded *= ((targets**2).sum(1) / (targets * coded).sum(1))[:, None]
    expected = 1.5 + offsets + coded @ query + ((targets - coded) * anchors).sum(1)
    scores = view(work, "estimates", "f4", 48)
    np.testing.assert_allclose(scores[:count], expected, atol=0.15 * expected.std())
    assert (scores[count:] > select.REAL).all()


@numba.njit
def smallest(work, scores, vectors, want):
    work = records.as_work(work)
    return select.pick(scores, vectors, select.cutoff(work, scores, vectors, want), work.picks)


@numba.njit
def sort(source, count, target):
    select.sort_keys(source, count, target)


def test_selection_and_sorting():
    rng, work = np.random.default_rng(0), Work(8, 8192, 1)
    for _ in range(200):
        count, want = rng.integers(1, 3000), int(2 ** rng.uniform(0, 10))
        scores = rng.normal(size=count) * 10.0 ** rng.integers(-9, 9)
        padded = own_copy(np.pad(scores, (0, -count % 16), constant_values=records.BIG), "f4")
        found = smallest(work.address, at(padded), len(padded) // 16, want)
        assert min(want, count) <= found <= 2 * want + 4
        assert set(view(work, "picks", "i4", found)) == set(padded.argsort()[:found])
        keys = own_copy(rng.integers(-(2**62), 2**62, min(want, count)))
        expected, out = np.sort(keys), own_copy(keys)
        sort(at(keys), len(keys), at(out))
        np.testing.assert_array_equal(out, expected)


@numba.njit
def widen_halves(source, count, target):
    for j in range(0, count, 16):
        simd.store(target + 4 * j, simd.floats_from_halves(source + 2 * j))


def test_every_finite_half_is_widened_exactly():
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    halves = halves[np.isfinite(halves)]
    out = np.empty(len(halves), np.float32)
    widen_halves(at(halves), len(halves), at(out))
    np.testing.assert_array_equal(out, halves)


@pytest.mark.parametrize("dtype", ["f4", "f2", "u1", "i1"])
@pytest.mark.parametrize("metric", METRICS)
def test_exact_search_over_each_stored_type(dtype, metric):
    rows = (clustered(900, 75) * 40 + 60).clip(-128 * (dtype != "u1"), 127).astype(dtype)
    queries, index = clustered(20, 75, seed=1) * 40 + 60, Index(75, metric)
    index.add(rows)
    assert index.info()["bytes"]["vectors"] < rows.nbytes + 400
    packed = index.search(queries)
    assert recall(packed, rows, queries, metric) == 1
    assert_same(index.search(queries[:3]), packed._make(part[:3] for part in packed))


@pytest.mark.parametrize("name", ["learned", "regions"])
def test_an_index_from_another_processor_keeps_its_promise(name):
    index = Index.open(Path(__file__).parent / "data" / f"v1-{name}.hix", scanner="native")
    cost = index.evaluate(clustered(300, index.dim, seed=1))
    assert cost.recall > 0.88 and cost.rows_scanned < 0.8 * len(index)
