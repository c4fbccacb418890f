import gc
import os

import pytest
import torch

from tests import simulated
from tests.simulated.build import why_unavailable

# `--simulated` skips the tests whose ids contain these.
NOT_SIMULATED = {
    "test_an_encoder_that_zeroes_its_padding_in_inference": "needs nested tensors",
    "test_it_trains_evaluates_saves_and_resumes": "needs a device that Accelerate knows",
    **dict.fromkeys(("hf_detr", "hf_switch", "hf_mamba", "diffusers_unet2d"), "slow to trace"),
    **dict.fromkeys(("tv_mobilenet_v3", "timm_efficientnet", "timm_convnext"), "slow to simulate"),
}


def pytest_addoption(parser):
    parser.addoption("--whole-zoo", action="store_true", help="run all of the zoo across processes")
    parser.addoption(
        "--simulated",
        action="store_true",
        help="run the tests that take `device`, and only those, on the simulated accelerators",
    )


def pytest_configure(config):
    gc.set_threshold(50_000)  # with the default, collections take a seventh of the time
    config.addinivalue_line("markers", "slow: left out by `make test`, unless it is given SLOW=1")
    config.addinivalue_line("markers", "sweep: every case but the first is slow")
    config.addinivalue_line("markers", "not_simulated(reason): left out by --simulated")
    if config.getoption("simulated") and not why_unavailable():
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # torch has one accelerator at a time
        simulated.install()


def pytest_unconfigure():
    gc.unfreeze()  # or extensions report leaks at exit


def pytest_generate_tests(metafunc):
    """A test that takes `device` runs on the CPU and on the first accelerator, if there is one."""
    chosen = [mark.args[0] for mark in metafunc.definition.iter_markers("parametrize")]
    if "device" not in metafunc.fixturenames or "device" in chosen:
        return
    if metafunc.config.getoption("simulated"):
        devices = simulated.DEVICES[:1]
    else:
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        devices = ["cpu", f"{accelerator.type}:0"] if accelerator else ["cpu"]
    metafunc.parametrize("device", devices, indirect=True)


@pytest.fixture
def device(request):
    return request.param


@pytest.fixture(autouse=True, scope="module")
def frozen_heap():
    """Keeps full collections quick, whatever libraries and caches the earlier tests have left."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def repeatable(tmp_path_factory, monkeypatch):
    """Seeded, in full float32 precision, and away from the user's cache of measured costs."""
    torch.manual_seed(0)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    # DeepSpeed sets this as it loads. Without a driver, each fake tensor then searches for NVML.
    monkeypatch.delenv("PYTORCH_NVML_BASED_CUDA_CHECK", raising=False)
    monkeypatch.setenv("FXPIPE_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """On the simulated devices, a test fails if a detector fires."""
    if not simulated.installed():
        return (yield)
    with simulated.checked():
        return (yield)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("simulated"):
        _keep_simulated(config, items)
        _mark_later_cases_slow(items)
        return
    _mark_later_cases_slow(item for item in items if item.get_closest_marker("sweep"))
    for item in items:  # for `pytest -m gpu`
        needs_one = any(mark.kwargs.get("reason") == "needs a GPU" for mark in item.iter_markers())
        if needs_one or _device_of(item) != "cpu":
            item.add_marker(pytest.mark.gpu)


def _keep_simulated(config, items):
    kept, dropped = [], []
    for item in items:
        fits = _device_of(item) in simulated.DEVICES
        (kept if fits and not item.get_closest_marker("not_simulated") else dropped).append(item)
    config.hook.pytest_deselected(items=dropped)
    items[:] = kept
    for item in items:
        for part, reason in NOT_SIMULATED.items():
            if part in item.name:
                item.add_marker(pytest.mark.skip(reason=reason))
        if reason := why_unavailable():
            item.add_marker(pytest.mark.skip(reason=reason))


def _mark_later_cases_slow(items):
    functions = set()
    for item in items:
        if item.function in functions:
            item.add_marker(pytest.mark.slow)
        functions.add(item.function)


def _device_of(item):
    return item.callspec.params.get("device", "cpu") if hasattr(item, "callspec") else "cpu"
