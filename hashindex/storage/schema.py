"""The saved format's names for what a snapshot holds. docs/format.md says what each means.

A snapshot is saved as a JSON tree whose leaves are the names of parts. Each part has plain
settings and NumPy arrays. Code may be renamed freely: only the right-hand sides here follow it.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from hashindex.core.memory import own_copy
from hashindex.core.metrics import METRICS, Metric
from hashindex.core.part import Column, Part, State
from hashindex.hashers import Hasher
from hashindex.metadata.blocks import Block, Metadata, Table
from hashindex.state.fitted_hasher import FittedHasher, Hashing
from hashindex.state.ids import Ids
from hashindex.state.lists import Buckets
from hashindex.state.model import Codebook, Model, Router
from hashindex.state.operating_points import Calibration
from hashindex.state.projection import Projection
from hashindex.state.rows import Rows
from hashindex.state.segment import Segment
from hashindex.state.snapshot import Settings, Snapshot

VERSION = 2


def _keys(same: str, **renamed: str) -> dict[str, str]:
    return {key: key for key in same.split()} | renamed


# For each class, its saved keys and the attributes that they hold. A key that an older version
# lacks gets the attribute's default.
KEYS: dict[type, dict[str, str]] = {
    Snapshot: _keys(
        "settings segments hashing model calibrations queries id_type next_id ceilings fields",
        held="held_out",
        learned="trained_rows",
        fresh_rows="full_training_rows",
        fresh_cost="full_training_cost",
        changed="changes",
        checked="changes_checked",
    ),
    Settings: _keys("dim metric recall storage routing seed hasher hasher_settings columns"),
    Segment: _keys("rows ids labels codes buckets live metadata"),
    Metadata: _keys("blocks"),
    Block: _keys("table patch"),
    Table: _keys("name count rows") | {"table.arrow": "file"},
    Model: _keys("codebook router groups", space="projection"),
    Hashing: _keys("fitted", space="projection"),
    Rows: _keys("name count dim vectors centre lengths", sketch="sq8"),
    Ids: _keys("name count first values text ends keys order"),
    Column: _keys("name values"),
    Buckets: _keys("name spans members blocks keys"),
    Projection: _keys("name metric mean shortest", unit="scale", projection="directions"),
    Codebook: _keys("name bounds codewords error"),
    Router: _keys("name centres costs group_costs sizes error", plain="by_distance"),
    Calibration: _keys("name queries tuned shifts", rungs="points"),
    FittedHasher: _keys("name rows pretrained"),
}
# The class under each key of the tree that holds more than a plain value.
CHILDREN: dict[str, type] = {
    **{"settings": Settings, "segments": Segment, "hashing": Hashing, "model": Model},
    **{"rows": Rows, "ids": Ids, "buckets": Buckets, "groups": Buckets, "space": Projection},
    **{"codebook": Codebook, "router": Router, "fitted": FittedHasher, "calibrations": Calibration},
    **{"metadata": Metadata, "blocks": Block, "table": Table, "patch": Table},
    **dict.fromkeys(("labels", "codes", "live", "held", "queries"), Column),
}


def _read_keys(value: Any) -> dict[str, Any]:
    found = {key: getattr(value, name) for key, name in KEYS[type(value)].items()}
    return {key: each.name if isinstance(each, Metric) else each for key, each in found.items()}


def _construct[T](kind: type[T], saved: dict[str, Any], **more: Any) -> T:
    values = {key: METRICS[each] if key == "metric" else each for key, each in saved.items()}
    return kind(**{KEYS[kind][key]: value for key, value in values.items()}, **more)


def list_parts(value: Any) -> Iterator[Part]:
    if isinstance(value, Part):
        yield value
    elif type(value) in KEYS:
        yield from list_parts(_read_keys(value))
    elif isinstance(value, Mapping | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from list_parts(item)


def verify_parts(*values: Any) -> None:
    """Check the mapped files of every part of these values."""
    for part in list_parts(values):
        part.verify()


def encode_tree(value: Any) -> Any:
    if isinstance(value, Part):
        return value.name
    if type(value) in KEYS:
        value = _read_keys(value)
    if isinstance(value, Mapping):
        return {key: encode_tree(item) for key, item in value.items()}
    return [encode_tree(item) for item in value] if isinstance(value, tuple) else value


def decode_tree(tree: Any, load: Callable[[type[Part], str], Part], kind: type = Snapshot) -> Any:
    """`load(kind, name)` reads one part."""
    if issubclass(kind, Part):
        return load(kind, tree)

    def decode(key: str, value: Any) -> Any:
        if key not in CHILDREN or value is None:
            return tuple(value) if isinstance(value, list) else value
        if key == "calibrations":
            return {name: load(Calibration, each) for name, each in value.items()}
        if key in ("segments", "blocks"):
            return tuple(decode_tree(each, load, CHILDREN[key]) for each in value)
        return decode_tree(value, load, CHILDREN[key])

    return _construct(kind, {key: decode(key, value) for key, value in tree.items()})


def encode_part(part: Part) -> State:
    values = _read_keys(part)
    if isinstance(part, FittedHasher):
        own, arrays = part.hasher.state()
        return values | {"hasher": part.hasher.name, "settings": own}, arrays
    arrays = {key: value for key, value in values.items() if isinstance(value, np.ndarray)}
    return {key: value for key, value in values.items() if key not in arrays}, arrays


def decode_part(kind: type[Part], settings: dict[str, Any], arrays: dict[str, np.ndarray]) -> Part:
    if kind is not FittedHasher:
        return _construct(kind, settings | arrays)
    name, own = (settings := dict(settings)).pop("hasher"), settings.pop("settings")
    if name not in Hasher.by_name:
        raise ImportError(f"import the module that defines hasher {name!r} first")
    return _construct(kind, settings, hasher=Hasher.by_name[name].restore(own, arrays))


def encode_snapshot(snapshot: Snapshot) -> dict[str, Any]:
    """What a pickle holds: the same plain values as a save, with arrays in place of files."""
    for part in (parts := list(list_parts(snapshot))):
        part.verify(again=True)
    return {"index": encode_tree(snapshot), "parts": {p.name: encode_part(p) for p in parts}}


def decode_snapshot(state: dict[str, Any]) -> Snapshot:
    def load(kind: type[Part], name: str) -> Part:
        settings, arrays = state["parts"][name]
        return decode_part(kind, settings, {key: own_copy(each) for key, each in arrays.items()})

    return decode_tree(state["index"], load)
