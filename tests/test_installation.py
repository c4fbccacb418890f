"""Installs the package as users do, into an environment with only its core dependencies.

Those are linked from this environment, since torch is gigabytes. Triton is left out.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
# The command runs the one-liner on its way, which saves importing torch once more.
PROGRAM = """
import copy
import importlib.util
import sys

import torch
from torch import nn

import fxpipe


def build():
    assert fxpipe.__file__.startswith(sys.prefix), fxpipe.__file__
    assert not any(map(importlib.util.find_spec, ["triton", "transformers", "timm", "tqdm"]))
    model, x = nn.Sequential(*(nn.Linear(8, 8) for _ in range(4))), torch.randn(4, 8)
    unsplit = copy.deepcopy(model)
    pipe = fxpipe.auto_pipeline(model)
    pipe(x).sum().backward()
    unsplit(x).sum().backward()
    torch.testing.assert_close(model[0].weight.grad.cpu(), unsplit[0].weight.grad)
    pipe.plan.save_html("plan.html")
    return unsplit
"""


def run(*command, folder, status=0):
    clean = {name: text for name, text in os.environ.items() if not name.startswith("PYTHON")}
    done = subprocess.run(command, cwd=folder, env=clean, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def core_distributions():
    """What installing the package would bring with it."""
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    wanted, seen = [Requirement(text) for text in declared], set()
    while wanted:
        requirement = wanted.pop()
        extras = frozenset({"", *requirement.extras})
        if requirement.name == "triton" or (requirement.name, extras) in seen:
            continue
        seen.add((requirement.name, extras))
        yield (distribution := metadata.distribution(requirement.name))
        for further in map(Requirement, distribution.requires or ()):
            if not further.marker or any(further.marker.evaluate({"extra": e}) for e in extras):
                wanted.append(further)


def accepts_torch(version, extras):
    """Whether the package, with these extras and those that they name, installs on that torch."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    texts = project["dependencies"].copy()
    for extra in extras:
        texts += project["optional-dependencies"][extra]
    for requirement in map(Requirement, texts):
        if requirement.name == "torch" and version not in requirement.specifier:
            return False
        if requirement.name == "fxpipe" and not accepts_torch(version, requirement.extras):
            return False
    return True


def test_users_and_the_tests_may_keep_the_oldest_torch():
    assert accepts_torch("2.11.0", ["demo", "onnx", "deepspeed", "test"])


@pytest.mark.parametrize("extra", ["dev", "benchmark"])
def test_developers_get_the_newest_torch(extra):
    assert accepts_torch("2.16.0", [extra])
    assert not accepts_torch("2.15.0", [extra])


@pytest.fixture
def environment(tmp_path):
    """The folder of its programs."""
    home = tmp_path / "environment"
    venv.create(home, symlinks=True)
    paths = sysconfig.get_paths("venv", {"base": home, "platbase": home})
    for distribution in core_distributions():
        for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (link := Path(paths["purelib"], name)).exists():
                link.symlink_to(distribution.locate_file(name))
    return Path(paths["scripts"])


@pytest.fixture
def source(tmp_path):
    """A copy of the working tree, so that building leaves nothing in the real one."""
    copy = tmp_path / "source"
    for folder in ("fxpipe", "tests"):
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / file, copy)
    return copy


def wheel(source):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", "dist", ".", folder=source)
    (built,) = source.glob("dist/*.whl")
    packed = {name for name in zipfile.ZipFile(built).namelist() if ".dist-info/" not in name}
    files = (path for path in (source / "fxpipe").rglob("*") if path.is_file())
    assert packed == {path.relative_to(source).as_posix() for path in files}
    return built


def git_url(source):
    git = ("git", "-c", "user.name=Test", "-c", "user.email=test@example.com")
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Source"]):
        run(*git, *command, folder=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [wheel, git_url])
@pytest.mark.sweep
def test_an_installed_package_works_without_triton_or_extras(
    package, source, environment, tmp_path
):
    python, command, work = environment / "python", environment / "fxpipe", tmp_path / "work"
    install = ("-m", "pip", "--python", python, "install", "--no-deps", package(source))
    run(sys.executable, *install, folder=tmp_path)
    shutil.rmtree(source)
    work.mkdir()
    (work / "program.py").write_text(PROGRAM)

    verified = run(command, "verify", "program.py:build", "--devices", "2xH100", folder=work)
    assert "matches the unsplit model" in verified
    assert "<svg" in (work / "plan.html").read_text()
    assert run(python, "-m", "fxpipe", "--version", folder=work).startswith("fxpipe ")
