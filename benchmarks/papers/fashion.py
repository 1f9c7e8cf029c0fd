"""How many of 100 results share the query's class, when one region is probed."""

from pathlib import Path

import h5py
import numpy as np

from hashindex import Index
from hashindex.hashers import HNN, LSH, NDT, Autoencoder, Tree

BITS = 6


def report(file: Path, device: str) -> None:
    with h5py.File(file) as data:
        rows, queries = data["train"][:], data["test"][:]
        labels, truth = data["train_labels"][:].astype(np.int64), data["test_labels"][:]
    few = np.full_like(labels, -1)
    kept = np.random.default_rng(0).permutation(len(labels))[: len(labels) // 20]
    few[kept] = labels[kept]

    def show(name: str, ids: np.ndarray) -> None:
        precision = (labels[ids] == truth[:, None]).sum() / (100 * len(truth))
        print(f"| {name} | {precision:.3f} |", flush=True)

    print("| Codes | Precision@100 |")
    for name, hasher, known in [
        ("hnn, all labels", HNN(BITS), labels),
        ("ndt, all labels", NDT(BITS), labels),
        ("tree, all labels", Tree(BITS), labels),
        ("hnn, 5% of labels", HNN(BITS), few),
        ("autoencoder, no labels", Autoencoder(BITS), None),
        ("lsh, one table", LSH(BITS, tables=1), None),
    ]:
        index = Index.build(
            rows, hasher=hasher, labels=known, routing="regions", device=device, threads=1
        )
        show(name, index.search(queries, k=100, probes=1, threads=1).ids)
    show("exact search", index.search(queries, k=100, recall=1.0, threads=1).ids)
