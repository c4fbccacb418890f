import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from fxpipe.adapters import to_torch_pipelining
from tests.models import Language, tokens


@pytest.mark.parametrize("engine", ["torch", "deepspeed"])
def test_two_ranks_train_like_the_unsplit_model(engine, tmp_path):
    """In processes of their own, since each engine takes the default process group."""
    if not importlib.util.find_spec(engine):
        pytest.skip(f"needs {engine}")
    if engine == "torch" and torch.__version__ < "2.12":
        pytest.skip("its stages cannot send integers")
    settings = dict(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", DS_ACCELERATOR="cpu")
    logs, ranks = [tmp_path / f"{rank}.log" for rank in range(2)], []
    try:
        for rank, log in enumerate(logs):
            command = [sys.executable, "-m", "tests.adapters.ranks", engine, tmp_path / "store"]
            env = os.environ | settings | dict(LOCAL_RANK=str(rank))
            with log.open("w") as file:
                options = dict(env=env, cwd=Path(__file__).parents[2], stdout=file, stderr=file)
                ranks.append(subprocess.Popen([*command, str(rank)], **options))
        codes = [process.wait() for process in ranks]
    finally:
        for process in ranks:
            process.kill()
    assert codes == [0, 0], "\n".join(log.read_text()[-4000:] for log in logs)


def test_what_is_missing_is_explained():
    with pytest.raises(RuntimeError, match="Upgrade" if torch.__version__ < "2.12" else "torchrun"):
        to_torch_pipelining(Language(), tokens())
