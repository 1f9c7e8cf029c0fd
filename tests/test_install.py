"""Installs, used from outside the checkout. HASHINDEX_LONG=1 adds the slow ones."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from pathlib import Path

import numpy as np
import oracle
import pytest

from hashindex import Neighbours

ROOT = Path(__file__).parents[1]
OFFLINE = ("--no-deps", "--no-index", "--no-build-isolation")
# Root ignores file modes, unless it gives up the capability that lets it.
OBEY_MODES = ("setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override")

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux is tested")
long = pytest.mark.skipif(not oracle.LONG, reason="needs HASHINDEX_LONG=1")


def run(*command, status=0, **how):
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, **how)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


class Environment:
    """A virtual environment, and a user who has a home and a working folder of their own."""

    def __init__(self, folder, with_pip=False):
        self.venv, self.home, self.work = (folder / name for name in ("venv", "home", "work"))
        venv.create(self.venv, with_pip=with_pip, symlinks=True)
        [self.site] = self.venv.glob("lib/*/site-packages")
        self.home.mkdir()
        self.work.mkdir()
        self.rows, self.queries = oracle.clustered(5200), oracle.clustered(100, seed=1)
        np.save(self.work / "rows.npy", self.rows)
        np.save(self.work / "queries.npy", self.queries)

    def borrow(self, without=()):
        """Link to the tests' own packages, in place of downloading them."""
        links = self.venv / "borrowed"
        shutil.rmtree(links, ignore_errors=True)
        links.mkdir()
        for entry in Path(sysconfig.get_path("purelib")).iterdir():
            if not entry.name.startswith(("hashindex", *without)):
                (links / entry.name).symlink_to(entry)
        (self.site / "borrowed.pth").write_text(str(links))

    def install(self, *arguments):
        run(self.venv / "bin/python", "-m", "pip", "install", *arguments, cwd=self.work)
        # Numba's cache is keyed by these times, so one compile serves each install of this source.
        for file in (self.site / "hashindex").rglob("*.py"):
            os.utime(file, (1e9, 1e9))

    def run(self, program, *arguments, status=0):
        prefix = OBEY_MODES if os.geteuid() == 0 else ()
        variables = {"HOME": str(self.home), "PATH": os.environ["PATH"]}
        command = (*prefix, self.venv / "bin" / program, *arguments)
        return run(*command, status=status, cwd=self.work, env=variables)

    @contextlib.contextmanager
    def read_only(self, *others):
        run("chmod", "-R", "a-w", self.site, *others)
        try:
            write = "import hashindex; open(hashindex.__file__ + '.new', 'w')"
            said = self.run("python", "-c", write, status=1)
            assert "PermissionError" in said and str(self.site) in said
            yield
        finally:
            run("chmod", "-R", "u+w", self.site, *others)

    def build(self, *options, status=0):
        return self.run("hashindex", "build", "rows.npy", "-o", "my.hix", *options, status=status)

    def recall(self):
        self.run("hashindex", "query", "my.hix", "queries.npy", "-o", "found.npz")
        with np.load(self.work / "found.npz") as found:
            return oracle.recall(Neighbours(**found), self.rows, self.queries)


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """The working tree as a repository of its own, with no build products left from before."""
    folder = tmp_path_factory.mktemp("clone")
    listed = run("git", "ls-files", "-z", "-co", "--exclude-standard", cwd=ROOT)
    for name in listed.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    # Under a git hook, the caller's variables would point these commands at the real repository.
    alone = {"cwd": folder, "env": {"PATH": os.environ["PATH"]}}
    run("git", "init", **alone)
    run("git", "add", ".", **alone)
    run("git", "-c", "user.name=test", "-c", "user.email=", "commit", "-m", "Test", **alone)
    return folder


@pytest.fixture(scope="module")
def wheel(clone, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", *OFFLINE, "-w", folder, clone)
    return next(folder.glob("hashindex-*.whl"))


def search_only_packages():
    page = (ROOT / "docs/install.md").read_text("utf-8")
    return re.search(r"pip install --no-deps \.\npip install (.*)", page)[1].split()


def test_the_wheel_holds_every_module_and_nothing_else(clone, wheel):
    wanted = {"hashindex/py.typed"}
    wanted |= {file.relative_to(clone).as_posix() for file in clone.glob("hashindex/**/*.py")}
    wanted |= {f"hashindex_{file.relative_to(clone)}" for file in clone.glob("cli/**/*.py")}
    with zipfile.ZipFile(wheel) as archive:
        held = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert not wanted - held, "add the package to [tool.setuptools] in pyproject.toml"
    assert not held - wanted


def test_the_search_only_recipe_names_every_dependency_but_torch():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    names = [re.match(r"[\w-]+", requirement)[0] for requirement in project["dependencies"]]
    assert sorted([*search_only_packages(), "torch"]) == sorted(names)


@long
def test_each_install_builds_and_queries(clone, wheel, tmp_path):
    # One test, because each stage uses the kernels that the first compiled.
    user = Environment(tmp_path)
    user.borrow()
    for source in (wheel, f"git+{clone.as_uri()}"):
        user.install(*OFFLINE, "--force-reinstall", source)
        shutil.rmtree(user.work / "my.hix", ignore_errors=True)
        with user.read_only():
            user.build()
            assert user.recall() > 0.9
        assert any(user.home.rglob("*.nbi")) and not any(user.site.rglob("*.nbi"))

    user.borrow(without=("torch", "sklearn", "matplotlib"))
    with user.read_only():
        assert user.recall() > 0.9
        assert "torch" in user.build(status=1)
    for module, extra in [("estimators", "sklearn"), ("plots", "plot")]:
        said = user.run("python", "-c", f"import hashindex.{module}", status=1)
        assert f'pip install ".[{extra}]"' in said


@long
@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_a_fresh_environment(kind, clone, wheel, tmp_path):
    import torch

    user = Environment(tmp_path, with_pip=True)
    # Left to itself, pip would take the newest torch: several gigabytes, with CUDA.
    same_torch = f"torch=={torch.__version__.split('+')[0]}"
    user.install(same_torch, wheel if kind == "wheel" else f"git+{clone.as_uri()}")
    user.build()
    assert user.recall() > 0.9


@long
def test_a_fresh_search_only_environment_with_nowhere_to_cache(wheel, rows, saved, tmp_path):
    user = Environment(tmp_path, with_pip=True)
    user.install("--no-deps", wheel)
    user.install(*search_only_packages())
    assert "No module named 'torch'" in user.run("python", "-c", "import torch", status=1)
    shutil.copytree(saved(), user.work / "my.hix")
    user.rows = rows
    with user.read_only(user.home, user.work / "my.hix"):
        assert user.recall() > 0.9
    assert not any(tmp_path.rglob("*.nbi"))
