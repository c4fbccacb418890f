import shlex
import sys
from typing import NamedTuple

import pytest

from fxpipe.cli import main

MODELS = """
import torch
from torch import nn

print("Chatter while importing.")


def mlp(width=16):
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(6)))


def with_inputs():
    return mlp(), torch.randn(6, 16)


def with_loss(batch=6):
    inputs = {"input": torch.randn(batch, 16), "target": torch.randn(batch, 16)}
    return mlp(), inputs, nn.functional.mse_loss


def tied():
    model = nn.Sequential(nn.Embedding(50, 16), mlp(), nn.Linear(16, 50, bias=False))
    model[2].weight = model[0].weight
    return model


def normalised():
    return nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Linear(16, 16))


def named(names):
    model = nn.Sequential()
    for name in names:
        model.add_module(name, nn.Linear(16, 16))
    return model


class Branching(nn.Sequential):
    def forward(self, x):
        x = self[0](x)
        return self[1](x) if x.sum() > 0 else self[2](x)


def untraceable():
    return Branching(*mlp()[:3])


def broken():
    return 1 / 0


def nothing():
    pass
"""


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def text(self):
        """The output, however it was wrapped."""
        return " ".join(self.out.split())


@pytest.fixture
def fxpipe(tmp_path, monkeypatch, capsys):
    """Runs a command line in a folder that holds `nets.py`."""
    (tmp_path / "nets.py").write_text(MODELS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    for name in ("USE_HUB_KERNELS", "DISABLE_SAFETENSORS_CONVERSION"):
        monkeypatch.setenv(name, "0")  # so that they are restored afterwards

    def run(line, *more, status=0):
        capsys.readouterr()
        try:
            found = main([*shlex.split(line), *more])
        except SystemExit as exit:
            found = exit.code
        result = Result(found, *capsys.readouterr())
        assert found == status, result.err
        return result

    yield run
    for name in [name for name in sys.modules if name.partition(".")[0] in ("nets", "stages")]:
        del sys.modules[name]
