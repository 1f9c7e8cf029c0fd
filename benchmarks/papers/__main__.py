"""python -m benchmarks.papers toys | mnist FOLDER | fashion FILE"""

from pathlib import Path

import click

from benchmarks.papers import fashion, mnist, toys

pictures = click.option(
    "--pictures",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="A folder to draw in.",
)
device = click.option("--device", default="auto", show_default=True)


@click.group()
def main() -> None:
    """Repeat the papers' experiments. Each prints the rows of a Markdown table."""


@main.command("toys")
@pictures
def run_toys(pictures: Path | None) -> None:
    """Two moons and two circles."""
    toys.report()
    if pictures:
        toys.draw(pictures)


@main.command("mnist")
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--leaves", type=click.Choice(list(mnist.EXPERIMENTS)), multiple=True)
@pictures
@device
def run_mnist(folder: Path, leaves: tuple[str, ...], pictures: Path | None, device: str) -> None:
    """TAO trees on MNIST, whose four gzipped idx files are in FOLDER."""
    try:
        digits = mnist.Digits(folder, device, pictures)
    except FileNotFoundError as error:
        raise click.ClickException(f"{error.filename} is missing") from error
    for name in leaves or mnist.EXPERIMENTS:
        mnist.EXPERIMENTS[name](digits)


@main.command("fashion")
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@device
def run_fashion(file: Path, device: str) -> None:
    """Same-class precision of one probe, on the fashion.hdf5 that `datasets` makes."""
    fashion.report(file, device)


if __name__ == "__main__":
    main()
