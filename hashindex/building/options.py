"""How a build runs, as opposed to what it builds."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

STAGES = (
    "projecting",
    "hashing",
    "finding exact answers",
    "settling",
    "finding neighbours",
    "training the router",
    "placing copies",
    "encoding",
    "calibrating",
)


@dataclass(frozen=True)
class Options:
    threads: int
    device: str = "auto"
    step: Callable[[str], None] = lambda stage: None
    """Told of each stage as it starts."""

    @contextlib.contextmanager
    def limits(self) -> Iterator[None]:
        """Hold BLAS, and torch if it is in use, to our count of threads."""
        from threadpoolctl import threadpool_limits

        with threadpool_limits(self.threads):
            yield


@contextlib.contextmanager
def progress_bar(wanted: bool | None) -> Iterator[Callable[[str], None]]:
    """A function to call at each stage. With None, the bar shows only on a terminal."""
    from tqdm import tqdm

    layout = "{desc:<24} {bar} {elapsed}"
    hidden = None if wanted is None else not wanted
    with tqdm(total=len(STAGES), bar_format=layout, disable=hidden, leave=False) as bar:

        def step(stage: str) -> None:
            bar.n = max(bar.n, STAGES.index(stage))
            bar.set_description_str(stage)

        yield step
