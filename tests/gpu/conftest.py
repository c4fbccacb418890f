"""The short selection that `make gpu` runs first. Most of it runs on the simulated devices too."""

import pytest
import torch


@pytest.fixture
def accelerators(device):
    """All that this machine has."""
    if device == "cpu":
        pytest.skip("needs an accelerator")
    kind = torch.device(device).type
    return [f"{kind}:{index}" for index in range(torch.accelerator.device_count())]
