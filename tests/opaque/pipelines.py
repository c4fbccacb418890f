"""Pipelines for tests that are about tracing."""

from functools import partial

from tests import compare

# The search for a schedule would take as long as all the rest of such a test.
split = partial(compare.split, schedule="1f1b")
