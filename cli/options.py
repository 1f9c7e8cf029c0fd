"""Arguments and options that several commands share."""

from pathlib import Path

import click

FILE = click.Path(path_type=Path)

index_argument = click.argument("path", metavar="INDEX", type=FILE)
vectors_argument = click.argument("vectors", nargs=-1, required=True, type=FILE)
dataset_option = click.option("--dataset", help="Which array of an HDF5 file to read.")
ids_option = click.option("--ids", type=FILE, help="An id for each row: .npy, or one a line.")
threads_option = click.option("--threads", type=int, help="By default, one for each core.")
scanner_option = click.option(
    "--scanner", default="auto", show_default=True, help="auto, native or faiss."
)
