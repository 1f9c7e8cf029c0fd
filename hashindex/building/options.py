"""How a build runs, as opposed to what it builds."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    threads: int
    device: str = "auto"
    step: Callable[[str], None] = lambda name: None
    """Told the name of each stage as it starts."""
