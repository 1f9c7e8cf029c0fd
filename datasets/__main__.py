"""python -m datasets [NAME...]: write benchmark sets to the user's cache folder."""

import click
import h5py
import numpy as np

from datasets.recipes import RECIPES
from datasets.sources import CACHE

NEIGHBOURS = 100


def exact_neighbours(
    rows: np.ndarray, queries: np.ndarray, distance: str
) -> tuple[np.ndarray, np.ndarray]:
    """Brute force in float64. It shares no code with the index that it is the truth for."""
    rows, queries = rows.astype(np.float64), queries.astype(np.float64)
    if distance == "angular":
        rows /= np.linalg.norm(rows, axis=1, keepdims=True)
        queries /= np.linalg.norm(queries, axis=1, keepdims=True)
    squares = np.einsum("ij,ij->i", rows, rows)
    found, distances = [], []
    for batch in np.array_split(queries, max(1, len(queries) // 100)):
        cost = -(batch @ rows.T)
        if distance == "angular":
            cost += 1
        elif distance == "euclidean":
            cost = np.sqrt(np.maximum(2 * cost + squares + (batch**2).sum(1)[:, None], 0))
        best = np.argpartition(cost, NEIGHBOURS, axis=1)[:, :NEIGHBOURS]
        best = np.take_along_axis(best, np.take_along_axis(cost, best, 1).argsort(1), 1)
        found.append(best)
        distances.append(np.take_along_axis(cost, best, 1))
    return np.concatenate(found), np.concatenate(distances)


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(RECIPES)))
def main(names: tuple[str, ...]) -> None:
    """Make the named sets, or all of them, as ann-benchmarks HDF5 files."""
    for name in names or RECIPES:
        path = CACHE / f"{name}.hdf5"
        if not path.exists():
            recipe, distance = RECIPES[name]
            arrays = dict(recipe())
            truth = exact_neighbours(arrays["train"], arrays["test"], distance)
            arrays["neighbors"], arrays["distances"] = truth
            partial = path.with_suffix(".partial")
            with h5py.File(partial, "w") as file:
                file.attrs["distance"] = distance
                file.update(arrays)
            partial.rename(path)
        click.echo(path)


if __name__ == "__main__":
    main()
