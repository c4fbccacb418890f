import gc
import weakref
from dataclasses import replace

import torch

from fxpipe.lazy.slicing import constants
from fxpipe.lazy.slicing.table import slicer_for
from tests.lazy.slicing.checks import activation, aten, check, record


def lookup(index):
    return record(aten.index.Tensor, activation(4, 3), [index]).call


def with_index(call, index):
    return replace(call, inputs=(call.inputs[0], replace(call.inputs[1], tensor=index)))


def test_calls_share_a_slicer_if_their_constants_are_equal():
    call = lookup(torch.tensor([2, 0]))
    slicer = slicer_for(call)
    assert slicer_for(with_index(call, torch.tensor([2, 0]))) is slicer
    assert slicer_for(with_index(call, torch.tensor([2, 1]))) is not slicer


def test_a_constant_that_is_refilled_between_steps_is_read_again():
    index = torch.tensor([2, 0])
    output = record(aten.index.Tensor, activation(4, 3), [index])
    with constants.reading_once():
        before = slicer_for(output.call)
    index.numpy()[:] = [1, 3]
    with constants.reading_once():
        assert slicer_for(output.call) is not before
        check(output)


def test_views_of_a_constant_are_read_once():
    index = torch.tensor([2, 0])
    with constants.reading_once():
        assert constants.read(index[:]) is constants.read(index[:])


def test_a_slicer_keeps_no_tensor_and_is_not_kept():
    index = torch.tensor([2, 0])
    with constants.reading_once():
        slicer = slicer_for(lookup(index))
    storage, kept = weakref.ref(index.untyped_storage()), weakref.ref(slicer)
    del index
    assert storage() is None
    del slicer
    gc.collect()
    assert kept() is None
