"""Keeping the recall promise of a snapshot: which queries to examine it on, and calibrating it."""

import dataclasses

import numpy as np

from hashindex.building.calibrate import Ladder, calibrate
from hashindex.building.exam import QUERIES, QUERIES_AT, Paper, set_exam
from hashindex.building.options import Options
from hashindex.calibration import COST, plan_of
from hashindex.searcher import make_scanner
from hashindex.snapshot import Snapshot

CHECK_QUERIES, CHECK_RECALL = 400, 0.93


def examined(queries: int) -> int:
    """How many of the user's queries are kept for calibration. The router learns from the rest."""
    return min(QUERIES, max(min(queries, 500), queries // 2))


def exam_of(
    snapshot: Snapshot, options: Options, counts: dict[int, int] = QUERIES_AT
) -> dict[int, Paper]:
    """The user's queries if there are any, or else rows that training never saw as queries."""
    scanner = make_scanner(_unremoved(snapshot), "native")
    if snapshot.queries:
        queries = snapshot.queries.values
        return set_exam(scanner, queries[: examined(len(queries))], None, options.threads, counts)
    assert snapshot.held
    rng, first = snapshot.generator(), snapshot.segments[0]
    held = snapshot.held.values[np.isin(snapshot.held.values, first.live_rows())]
    later = snapshot.live_rows()[first.size :]
    count = min(QUERIES, len(held) * snapshot.size // max(first.size, 1))
    # Old and new rows ask in proportion to their numbers.
    later = rng.permutation(later)[: round(count * len(later) / snapshot.size)]
    rows = rng.permutation(np.concatenate([held[: count - len(later)], later]))
    return set_exam(scanner, snapshot.vectors(rows), rows, options.threads, counts)


def _unremoved(snapshot: Snapshot) -> Snapshot:
    """A search allows for removed rows as it does for a filter, so calibration counts them in."""
    return snapshot.but(
        segments=tuple(dataclasses.replace(s, live=None) for s in snapshot.segments)
    )


def calibrated(
    snapshot: Snapshot, scanner: str, options: Options, exam: dict[int, Paper] | None = None
) -> Snapshot:
    options.step("calibrating")
    papers = (exam or exam_of(snapshot, options)).values()
    searching = make_scanner(_unremoved(snapshot), scanner)
    calibration = calibrate(searching, papers, options.threads, tuned=bool(snapshot.queries))
    return snapshot.but(calibrations={**snapshot.calibrations, scanner: calibration})


def search_cost(snapshot: Snapshot, scanner: str) -> float:
    rung = snapshot.calibrations[scanner].effort(10, CHECK_RECALL)
    return float(snapshot.size if rung is None else rung[COST])


def spot_check(snapshot: Snapshot, scanner: str, options: Options) -> tuple[bool, float]:
    """Whether one calibrated plan still keeps its promise, and what it now costs."""
    rung = snapshot.calibrations[scanner].effort(10, CHECK_RECALL)
    if rung is None:
        return False, snapshot.size
    paper = exam_of(snapshot, options, {10: CHECK_QUERIES})[10]
    ladder = Ladder(make_scanner(_unremoved(snapshot), scanner), paper, options.threads)
    recalls, _, cost = ladder.measure(plan_of(rung))
    return bool(recalls.mean() >= CHECK_RECALL), cost
