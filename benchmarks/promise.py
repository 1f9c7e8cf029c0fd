"""python -m benchmarks.promise [SET...]: the recall delivered for each recall asked."""

import click

from benchmarks.sets import SETS, default_index, load, recall_of
from hashindex import Index
from hashindex.bench.report import table

ASKED = 0.8, 0.9, 0.95, 0.99


@click.command()
@click.argument("sets", nargs=-1)
def main(sets: tuple[str, ...]) -> None:
    lines = []
    for name in sets or SETS:
        data = load(name)
        for scanner in ("native", "faiss"):
            index = Index.open(default_index(data), scanner=scanner)
            for tuned in (False, True) if data.sample is not None else (False,):
                if tuned:
                    index.tune(data.sample)
                cells = [
                    " ".join(f"{recall_of(index, data, k, recall=r):.3f}" for r in ASKED)
                    for k in (1, 10, 100)
                ]
                lines.append([name + ", tuned" * tuned, scanner, *cells])
    click.echo(f"Each cell: the recall delivered when {', '.join(map(str, ASKED))} is asked\n")
    click.echo(table(["set", "scanner", "k = 1", "k = 10", "k = 100"], lines))


if __name__ == "__main__":
    main()
