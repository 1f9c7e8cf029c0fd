"""The kernels' scratch memory. A search borrows one set, so searches never share any."""

import numpy as np

from hashindex.scan import records
from hashindex.space import WIDEST
from hashindex.storage.memory import allocate

_BY_DIM = ("query", "shifted", "decoded", "shorts")
_BY_WIDTH = ("projected", "projected_shorts", "tables", "float_tables")
_idle: dict[tuple[int, int, int], list["Work"]] = {}


class Work:
    """Room for the worst case. Pages that a search never touches take no memory."""

    def __init__(self, dim: int, entries: int, groups: int) -> None:
        sizes = dict.fromkeys(records.BUFFERS.split(), 8 * entries)
        sizes |= dict.fromkeys(_BY_DIM, 4 * dim) | dict.fromkeys(_BY_WIDTH, 64 * WIDEST)
        sizes["counting"] = 4 * max(WIDEST, groups)
        sizes["packed"] = records.PACKED_BYTES
        # The odd number of spare lines also spreads the buffers over the cache's sets.
        starts = np.cumsum([0, *((size + 63) // 64 * 64 + 7 * 64 for size in sizes.values())])
        self.memory = allocate((int(starts[-1]),), np.uint8, sparse=True)
        offsets = dict(zip(sizes, starts.tolist(), strict=False))
        counting = self.memory[offsets["counting"] :][: sizes["counting"]].view(np.int32)
        counting[:] = np.arange(len(counting))
        addresses = {name: records.address(self.memory) + at for name, at in offsets.items()}
        self.state = records.fill(records.WORK, block_capacity=entries // 16, **addresses)
        self.address = records.address(self.state)


class Pool:
    """Scratch for indexes of about one size. `idle.pop()` and `idle.append()` need no lock."""

    def __init__(self, dim: int, entries: int, groups: int) -> None:
        self._sizes = (dim, 1 << max(entries, 4095).bit_length(), 1 << groups.bit_length())
        self.idle = _idle.setdefault(self._sizes, [])

    def borrow(self) -> Work:
        try:
            return self.idle.pop()
        except IndexError:
            return Work(*self._sizes)
