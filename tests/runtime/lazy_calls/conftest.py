import pytest

from fxpipe.runtime.lazy.switch import lazy_execution


@pytest.fixture
def lazily():
    """Spares a test the static trace, which takes most of a first step."""
    with lazy_execution("always"):
        yield
