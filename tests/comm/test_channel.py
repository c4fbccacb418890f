"""A rank's own failures are told apart from those of its transport."""

from unittest.mock import Mock

import pytest
import torch

from fxpipe.comm import Aborted, MessageSpec
from fxpipe.comm.backend import spec_of
from fxpipe.comm.c10d import buffers
from fxpipe.comm.c10d.buffer_pool import BufferPool
from fxpipe.comm.channel import WaitTracker


def test_a_failure_to_pack_a_message_is_not_blamed_on_the_peer():
    unreadable, operator = [torch.empty(2, device="meta")], WaitTracker(0, 60)
    manifest, pool = MessageSpec.of("", (spec_of(unreadable[0]),)), BufferPool(torch.device("cpu"))
    with pytest.raises(RuntimeError, match="meta"):
        operator.timed_call("", 1, None, buffers.pack, unreadable, manifest, pool)
    with pytest.raises(Aborted, match="lost touch with rank 1"):
        operator.timed_call("", 1, None, Mock(side_effect=ConnectionResetError))
