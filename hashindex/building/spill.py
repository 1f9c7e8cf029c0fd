"""A few buckets for a row, chosen with no knowledge of its neighbours.

The first is the one that a search for the row would open first. Queries miss that bucket when
they lie along the row's offset from its centre, so the next is a near one whose own offset is at
right angles to that. The idea is SOAR's (Sun and others, 2023). A row gets such a copy only if
that bucket is nearly as good as its first, so rows on a border get several, and others none.
"""

from weakref import WeakKeyDictionary

import numpy as np

from hashindex.building.assemble import distance_model, router_of
from hashindex.model import Model
from hashindex.rows import chunks
from hashindex.scan import tables
from hashindex.scan.compiling import jit
from hashindex.threads import spread

MOST_BUCKETS, COPIES = 3, 1.9  # of one row, and on average
CANDIDATES = 8
ALIGNMENT_COST = 2.0
_by_distance: WeakKeyDictionary[Model, Model] = WeakKeyDictionary()


def _in_turn(
    points: np.ndarray,
    routes: np.ndarray,
    table: np.ndarray,
    scales: np.ndarray,
    chosen: np.ndarray,
    dearness: np.ndarray,
) -> None:
    """Each row's best buckets, and what each costs as a multiple of the first."""
    width = points.shape[1]
    offsets, costs = np.empty((routes.shape[1], width), np.float32), np.empty(routes.shape[1])
    squares = np.empty(routes.shape[1], np.float32)
    for i in range(len(points)):
        point, best = points[i], 0
        for j, bucket in enumerate(routes[i]):
            centre, scale, offset = table[max(bucket, 0)], scales[max(bucket, 0)], offsets[j]
            square = np.float32(1e-30)
            for d in range(width):
                offset[d] = centre[d] * scale - point[d]
                square += offset[d] * offset[d]
            squares[j], costs[j] = square, square if bucket >= 0 else np.inf
        chosen[i, 0], dearness[i, 0], first = max(routes[i, best], 0), 0, np.float64(squares[best])
        for copy in range(1, chosen.shape[1]):
            last, costs[best] = offsets[best], np.inf
            for j in range(len(costs)):
                along, offset = np.float32(0), offsets[j]
                for d in range(width):
                    along += offset[d] * last[d]
                costs[j] += ALIGNMENT_COST * np.float64(along) ** 2 / squares[best]
            best = int(costs.argmin())
            chosen[i, copy], dearness[i, copy] = routes[i, best], costs[best] / first


_choose = jit(_in_turn, fastmath={"reassoc", "contract"})


def placing_model(model: Model) -> Model:
    """Under inner product a search for a row does not lead to the row's own neighbourhood."""
    if model.space.metric != "ip":
        return model
    if model not in _by_distance:
        centres, groups = model.centres, model.group_of
        strays = centres - centres.mean(axis=0)
        _by_distance[model] = distance_model(model.space, model.codebook, centres, groups, strays)
    return _by_distance[model]


def spill(model: Model, points: np.ndarray, threads: int) -> np.ndarray:
    """The buckets of each projected row, then -1."""
    router, plan = router_of(placing_model(model)), model.by_count(CANDIDATES)
    table = model.router.centres.view()
    table.flags.writeable = False  # as when it is mapped, so that one compilation serves both
    scales = model.centre_scale * tables.steps(table)
    stored = np.empty((len(points), MOST_BUCKETS), np.int32)
    dearness = np.empty(stored.shape)

    def place(run: slice) -> None:
        routes = router.route(points[run], CANDIDATES, plan, True)[0]
        _choose(points[run], routes, table, scales, stored[run], dearness[run])

    spread(place, chunks(*points.shape), threads)
    share = (COPIES - 1) / (MOST_BUCKETS - 1)
    stored[~(dearness < np.quantile(dearness[:, 1:], share, method="higher"))] = -1
    return stored
