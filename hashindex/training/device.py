"""Where training runs, and how it is kept repeatable."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

# Modules draw from torch's one global generator, so two fits at once would mix their draws.
_GENERATOR = threading.RLock()


def pick_device(name: str) -> torch.device:
    """The device called "cpu", "cuda" or "cuda:n"; "auto" is the GPU where there is one."""
    name = str(name)
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9][0-9]?))?", name):
        raise ValueError(f"device must be 'auto', 'cpu', 'cuda' or 'cuda:n', not {name!r}")
    device = torch.device(name)
    if device.type == "cuda":
        if not torch.cuda.is_available():
            raise ValueError(f"device {name!r} needs CUDA, and torch finds none; use 'cpu'")
        if (device.index or 0) >= torch.cuda.device_count():
            raise ValueError(f"there is no {name}: torch finds {torch.cuda.device_count()} GPUs")
    return device


@contextmanager
def on_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Train in float32 from this seed, then put the caller's random state and modes back."""
    gpus = [device] if device.type == "cuda" else []
    with _GENERATOR, torch.random.fork_rng(gpus), torch.inference_mode(False), torch.enable_grad():
        torch.default_generator.manual_seed(int(seed))
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(int(seed))
        precision = torch.get_default_dtype()
        torch.set_default_dtype(torch.float32)
        try:
            yield
        finally:
            torch.set_default_dtype(precision)
