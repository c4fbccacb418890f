"""One script under python and torchrun, on one host and on two."""

import os
import runpy
import shutil
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

from tests.ranks import free_port

ROOT = Path(__file__).parents[2]
SCRIPT = str(Path(__file__).with_name("training_script.py"))


def torchrun(*arguments, inside=(), interface="lo"):
    environment = os.environ | dict(GLOO_SOCKET_IFNAME=interface, PYTHONPATH=str(ROOT))
    command = [*inside, sys.executable, "-m", "torch.distributed.run", *arguments]
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    return subprocess.Popen(command, env=environment, **pipes)


def on_one_host(*arguments):
    where = "--master-addr=127.0.0.1", f"--master-port={free_port()}", "--nproc-per-node=2"
    return torchrun(*where, SCRIPT, *arguments)


def losses(output):
    """Each process's losses, by its id."""
    found = {}
    for line in output.splitlines():
        process, _, loss = line.split()
        found.setdefault(int(process), []).append(float(loss))
    return found


@pytest.fixture
def expected(capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", [SCRIPT, "unsplit"])
    runpy.run_path(SCRIPT)
    return pytest.approx(*losses(capsys.readouterr().out).values())


def test_torchrun_gives_the_unsplit_losses_and_ends_quietly(expected):
    launcher = on_one_host()
    output, errors = launcher.communicate()
    assert launcher.returncode == 0, errors
    assert list(losses(output).values()) == [expected] * 2
    assert "Traceback" not in errors and "terminate" not in errors


@pytest.mark.slow
def test_no_process_outlives_one_that_is_killed():
    launcher = on_one_host("die")
    output, _ = launcher.communicate()
    assert launcher.returncode != 0 and len(losses(output)) == 2
    for process in losses(output):
        with pytest.raises(ProcessLookupError):
            os.kill(process, 0)


@pytest.fixture
def hosts():
    """Two network namespaces, joined by a cable."""
    names = [f"fxpipe-{uuid.uuid4().hex[:8]}" for _ in range(2)]

    def ip(command, check=True):
        return subprocess.run(["ip", *command.split()], check=check, capture_output=True)

    if not shutil.which("ip") or ip(f"netns add {names[0]}", check=False).returncode:
        pytest.skip("needs iproute2, and the right to make network namespaces")
    try:
        ip(f"netns add {names[1]}")
        ip(f"link add cable netns {names[0]} type veth peer name cable netns {names[1]}")
        for number, name in enumerate(names, 1):
            ip(f"-n {name} address add 10.77.0.{number}/24 dev cable")
            for link in ("cable", "lo"):
                ip(f"-n {name} link set {link} up")
        yield names
    finally:
        for name in names:
            ip(f"netns delete {name}", check=False)


@pytest.mark.slow
def test_two_hosts(hosts, expected):
    launchers = [
        torchrun(
            *("--nnodes=2", f"--node-rank={number}", "--nproc-per-node=1"),
            *("--master-addr=10.77.0.1", "--master-port=29500", SCRIPT),
            inside=("ip", "netns", "exec", name),
            interface="cable",
        )
        for number, name in enumerate(hosts)
    ]
    try:
        for launcher in launchers:
            output, errors = launcher.communicate()
            assert launcher.returncode == 0, errors
            assert list(losses(output).values()) == [expected]
    finally:
        for launcher in launchers:
            launcher.terminate()
