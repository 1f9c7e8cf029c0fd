import csv
import json
import subprocess
import sys

import h5py
import numpy as np
import pytest
from click.testing import CliRunner
from hashindex_cli import main
from oracle import recall

from hashindex import Index, Neighbours


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("rows.npy", np.eye(4))

    def run(line, fails=False):
        result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
        assert (result.exit_code != 0) == fails, result.output
        return result.stderr if fails else result.stdout

    return run


def test_build_query_info_and_tune(run, rows, queries):
    with h5py.File("set.hdf5", "w") as file:
        file.update(train=rows[:6000], test=queries[:300], learn=queries[300:])
        file.attrs["distance"] = "angular"
    assert run("build set.hdf5 -o i.hix --recall 0.9 --progress") == ""
    run("query i.hix set.hdf5 -k 7 -o r.npz")
    found = Neighbours(**np.load("r.npz"))
    assert found.ids.shape == (300, 7)
    assert recall(found, rows[:6000], queries[:300], "cosine") > 0.885
    shown = run("info i.hix")
    assert all(word in shown for word in ("cosine", "median", "held-out", "vectors", "0.99"))
    run("tune i.hix set.hdf5")
    assert json.loads(run("info i.hix --json"))["calibration"]["queries"] == 300
    assert "is sound" in run("verify i.hix")


def test_text_ids_stay_text_in_every_output(run, tmp_path):
    ids = ["007", "=1+1", 'é, "quoted"', "-5"]
    (tmp_path / "ids.txt").write_bytes("\r\n".join([*ids, ""]).encode("utf-8-sig"))
    run("build rows.npy -o i.hix --ids ids.txt")
    for suffix in ("csv", "jsonl", "npz"):
        run(f"query i.hix rows.npy -k 1 -o r.{suffix}")
    with open("r.csv", encoding="utf-8", newline="") as file:
        assert [row["id"] for row in csv.DictReader(file)] == ["007", "'=1+1", ids[2], "'-5"]
    assert [
        json.loads(line)["ids"][0] for line in (tmp_path / "r.jsonl").read_text().splitlines()
    ] == ids
    assert np.load("r.npz")["ids"][:, 0].tolist() == ids
    assert run("query i.hix rows.npy -k 1 --format table").splitlines()[1].split() == [
        "0",
        "1",
        "0",
        "007",
    ]


def test_add_remove_allow_and_radius(run, tmp_path):
    run("build rows.npy -o i.hix")
    run("add i.hix rows.npy")
    run("remove i.hix 0 1 99")
    assert Index.open("i.hix").ids.tolist() == [2, 3, 4, 5, 6, 7]
    (tmp_path / "allow.txt").write_text("2\n4\n6\n")
    lines = run("query i.hix rows.npy --allow allow.txt --radius 0 --format jsonl").splitlines()
    assert [json.loads(line)["ids"] for line in lines] == [[4], [], [2, 6], []]
    run("query i.hix rows.npy --radius 0 -o r.npz")
    assert np.load("r.npz")["starts"].tolist() == [0, 1, 2, 4, 6]


def test_labels_select_supervised_training(run, rows, tmp_path):
    np.save("rows.npy", rows[:600])
    labels = (rows[:600, 0] > 0).astype(int)
    np.savetxt("labels.txt", labels, "%d")
    run("build rows.npy -o i.hix --labels labels.txt")
    found = Index.open("i.hix").search(rows[:600], probes=1)
    assert (labels[found.ids] == labels[:, None]).mean() > 0.95


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("build missing.npy -o n.hix", "there is no file missing.npy"),
        ("build nan.npy -o n.hix", "row 1 holds a NaN"),
        ("build flat.npy -o n.hix", "found (3,)"),
        ("build junk.npy -o n.hix", "cannot read junk.npy"),
        ("build junk.hdf5 -o n.hix", "cannot read junk.hdf5"),
        ("build rows.npy -o n.hix --metric taxi", "unknown metric 'taxi'"),
        ("build odd.hdf5 -o n.hix", "distance 'hamming'"),
        ("build odd.hdf5 -o n.hix --dataset other", "no dataset 'other'; it holds train"),
        ("build rows.npy -o flat.npy", "is not an index, so it will not be replaced"),
        ("query n.hix rows.npy", "there is no index at"),
        ("query rows.npy rows.npy", "is not an index"),
        ("query i.hix flat.npy", "must be shaped (rows, 4) or (4,)"),
        ("query i.hix rows.npy -o r.xls", "must end in .npz, .csv or .jsonl"),
        ("remove i.hix seven", "found 'seven'"),
    ],
)
def test_an_error_is_one_line_that_names_the_cause(run, tmp_path, line, message):
    np.save("nan.npy", [[1], [np.nan]])
    np.save("flat.npy", np.ones(3))
    for name in ("junk.npy", "junk.hdf5"):
        (tmp_path / name).write_text("not an array")
    with h5py.File("odd.hdf5", "w") as file:
        file["train"], file.attrs["distance"] = np.eye(2), "hamming"
    run("build rows.npy -o i.hix")
    error = run(line, fails=True)
    assert message in error and error.count("\n") == 1
    assert not (tmp_path / "n.hix").exists()


def test_a_failed_query_leaves_the_old_results(run, tmp_path):
    run("build rows.npy -o i.hix")
    (tmp_path / "r.csv").write_text("old")
    run("query i.hix rows.npy -o r.csv --recall 7", fails=True)
    assert (tmp_path / "r.csv").read_text() == "old" and not list(tmp_path.glob(".*"))


def test_help_imports_no_numerics():
    code = "import sys, hashindex_cli; assert not {'numpy', 'numba'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_closed_pipe_is_no_error(saved, queries, tmp_path):
    np.save(tmp_path / "q.npy", queries)
    command = [
        sys.executable,
        "-m",
        "hashindex_cli",
        "query",
        saved(),
        tmp_path / "q.npy",
        "-k",
        "99",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"query,rank,id,distance\n"
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode == 0
