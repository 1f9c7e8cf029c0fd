import functools

import pytest
from oracle import clustered

from hashindex import Index


@pytest.fixture(scope="session")
def rows():
    rows = clustered(12_000)
    rows.flags.writeable = False
    return rows


@pytest.fixture(scope="session")
def queries():
    return clustered(600, seed=1)


@pytest.fixture(scope="session")
def saved(rows, tmp_path_factory):
    """The path of an index of `rows`, built once for each set of arguments. Do not change it."""

    @functools.cache
    def saved(metric="l2", **settings):
        path = tmp_path_factory.mktemp("built") / "index.hix"
        Index.build(rows, metric, path=path, **settings)
        return path

    return saved


@pytest.fixture
def index(saved):
    return Index.open(saved())
