"""The comparison of binary codes."""

import itertools
import json

import numpy as np
import pytest
from click.testing import CliRunner
from hashindex_cli import main
from oracle import clustered, distances

from hashindex.bench.codes import compare_codes
from hashindex.bench.data import Dataset, load_dataset
from hashindex.bench.labels import Labels, load_labels, mean_average_precision
from hashindex.hashers import LSH


def test_map_is_the_mean_over_every_order_of_the_ties():
    codes = np.array([[0], [1], [2], [4], [3], [5], [0]], np.uint8)
    rows = np.array([[1, -1], [0, -1], [2, 0], [1, -1], [0, -1], [1, -1], [-1, -1]])
    precisions = []
    for order in map(list, itertools.permutations(range(6))):
        ranked = sorted(order, key=lambda row: np.bitwise_count(codes[row, 0]))
        hits = (rows[ranked] == 0).any(1)
        precisions.append((hits.cumsum() / np.arange(1, 7))[hits].mean())
    labels = Labels(rows, np.array([[0, -1], [7, -1]]), rows)
    assert mean_average_precision(codes, codes[:2], labels) == pytest.approx(np.mean(precisions))


def test_recall_is_the_share_of_the_true_k_among_the_nearest_codes():
    rows, queries = clustered(1000), clustered(100, seed=1)
    report = compare_codes(Dataset("blobs", rows, queries, "l2"), ["lsh", "itq"], [64], k=3)
    encode = LSH(64, 1).fit(rows).encode
    bits = np.bitwise_count(encode(queries)[:, None] ^ encode(rows)).sum(-1)
    found, true = bits.argsort(1, kind="stable")[:, :30], distances(rows, queries).argsort(1)[:, :3]
    (result,) = report.results
    assert result.recall == pytest.approx((found[..., None] == true[:, None]).any(1).mean(), 0.02)
    assert "Left out itq at 64 bits" in report.text()


def test_bench_with_labels_holds_them_out_with_the_queries(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("rows.npy", rows := clustered(300, 16))
    np.save("labels.npy", np.where(rows[:, 0] > 0, "right", "left"))
    data = load_dataset(tmp_path / "rows.npy")
    labels = load_labels(data, tmp_path / "labels.npy", share=0.1)
    assert np.array_equal(labels.queries[:, 0], data.queries[:, 0] > 0)
    assert np.array_equal(labels.rows[:, 0], data.rows[:, 0] > 0)
    assert (labels.taught >= 0).sum() == 27

    line = "rows.npy --labels labels.npy --bits 16 --only hnn -o out"
    result = CliRunner().invoke(main, ["bench", *line.split()], catch_exceptions=False)
    results = json.loads((tmp_path / "out/rows-codes.json").read_text())["results"]
    scores = {each["hasher"]: each["mean_average_precision"] for each in results}
    assert scores["hnn"] > 0.9 > max(scores["itq"], scores["lsh"])
    assert result.stdout == (tmp_path / "out/rows-codes.md").read_text()
    assert (tmp_path / "out/rows-codes.png").read_bytes().startswith(b"\x89PNG")
    error = CliRunner().invoke(main, f"bench {line} --queries rows.npy".split()).stderr
    assert "--query-labels" in str(error)
