"""The commands and the suites' adapter, run on real indexes."""

import importlib
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from click.testing import CliRunner
from hashindex_cli.bench import bench

from benchmarks import compare
from hashindex.bench.data import load_dataset
from hashindex.bench.report import Report
from hashindex.bench.truth import Truth

PNG = b"\x89PNG"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bench")
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(20, 16))[rng.integers(20, size=1200)] + rng.normal(size=(1200, 16))
    with h5py.File(folder / "blobs.hdf5", "w") as file:
        file.attrs["distance"] = "angular"
        file["train"], file["test"], file["learn"] = np.split(vectors.astype("f4"), [1000, 1100])
    return folder


def invoke(command, folder, *options):
    places = ["--cache", folder, "-o", folder / command.name, "--rounds", 1]
    words = [str(word) for word in ("blobs", *places, *options)]
    # Click keeps a command's first help option, and other tests expect the group's.
    return CliRunner().invoke(command, words, help_option_names=["-h", "--help"])


def test_bench_writes_json_a_table_and_a_plot(folder):
    result = invoke(bench, folder, "--only", "hnn", "--only", "kmeans", "--only", "exact", "-k", 5)
    assert result.exit_code == 0, result.output
    report = Report.load(folder / "bench/blobs.json")
    assert {r.family for r in report.results} == {
        "hashindex hnn",
        "k-means buckets",
        "exact search",
    }
    assert all(r.recall >= r.target and r.k == 5 and r.rows_scanned for r in report.results)
    assert result.stdout == (folder / "bench/blobs.md").read_text()
    assert (folder / "bench/blobs.png").read_bytes().startswith(PNG)


def test_bench_lists_the_contenders_when_one_is_unknown(folder):
    error = invoke(bench, folder, "--only", "hnsw").exception
    assert "no contender is called 'hnsw'; choose from hnn" in str(error)


def test_compare_gives_ratios_and_says_what_it_left_out(folder):
    wanted = r"^hashindex|KMeansBuckets.buckets=15|tables=4"
    result = invoke(compare.main, folder, "--build", wanted, "--seconds", 0.01)
    assert result.exit_code == 0, result.output
    summary = (folder / "main/summary.md").read_text()
    for row in "fastest peer, single, 0.95@100", "classical LSH", "FAISS scanner /", "size /":
        assert row in summary
    assert "Left out (not in the cache): " in summary
    assert (folder / "main/headline.png").read_bytes().startswith(PNG)
    assert invoke(compare.main, folder, "--report-only").stdout == summary


def test_the_adapter_answers_the_calls_that_the_suites_make(folder, tmp_path, monkeypatch):
    for part in "base", "hashindex":
        (tmp_path / "suite" / part).mkdir(parents=True)
    (tmp_path / "suite/base/module.py").write_text("class BaseANN: ...")
    shutil.copy(Path(compare.__file__).parent / "adapters/module.py", tmp_path / "suite/hashindex")
    monkeypatch.syspath_prepend(tmp_path)
    adapter = importlib.import_module("suite.hashindex.module").HashIndex
    with pytest.raises(ValueError, match="no 'jaccard' distance"):
        adapter("jaccard", "hnn")

    data = load_dataset(folder / "blobs.hdf5")
    algorithm = adapter("angular", "hnn")
    algorithm.fit_ood(data.rows, data.sample, None)
    algorithm.set_query_arguments(0.99)
    singly = np.array([algorithm.query(query, 10) for query in data.queries])
    algorithm.batch_query(data.queries, 10)
    np.testing.assert_array_equal(algorithm.get_batch_results(), singly)
    assert Truth(data, 10).recall(singly) > 0.95
    assert "recall=0.99" in str(algorithm)
