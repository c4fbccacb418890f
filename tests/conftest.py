import pytest
import torch

ACCELERATOR = torch.accelerator.current_accelerator(check_available=True)
DEVICES = ["cpu"] + ([f"{ACCELERATOR.type}:0"] if ACCELERATOR else [])


@pytest.fixture(params=DEVICES)
def device(request):
    """Every kind of device present."""
    return request.param


@pytest.fixture(autouse=True)
def repeatable(tmp_path_factory, monkeypatch):
    """Seeded, in full float32 precision, and away from the user's cache of measured costs."""
    torch.manual_seed(0)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setenv("FXPIPE_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))


def pytest_addoption(parser):
    parser.addoption("--whole-zoo", action="store_true", help="run all of the zoo across processes")


def pytest_collection_modifyitems(items):
    """Marks whatever runs on an accelerator, for `pytest -m gpu`."""
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        needs_one = any(mark.kwargs.get("reason") == "needs a GPU" for mark in item.iter_markers())
        if needs_one or parameters.get("device", "cpu") != "cpu":
            item.add_marker(pytest.mark.gpu)
