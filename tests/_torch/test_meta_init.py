"""Building modules with their parameters on the meta device."""

from concurrent.futures import ThreadPoolExecutor

from torch import nn

from fxpipe._torch.meta_init import MetaParameters
from tests.models import Language


def test_parameters_have_no_memory_while_buffers_keep_their_values():
    with MetaParameters().on_registration():
        norm = nn.BatchNorm1d(2)
    assert norm.weight.is_meta and norm.running_var.tolist() == [1, 1]
    assert not nn.Linear(2, 2).weight.is_meta


def test_a_parameter_that_is_registered_twice_stays_tied():
    model = Language()
    with MetaParameters().on_registration():
        shared = nn.ParameterList([model.embed.weight, model.head.weight])
    assert shared[0].is_meta and shared[0] is shared[1]


def test_kept_and_lazy_parameters_and_other_threads_are_left_alone():
    with MetaParameters(keep=lambda parameter: parameter.dim() == 1).on_registration():
        layer, lazy = nn.Linear(2, 2), nn.LazyLinear(2)
        with ThreadPoolExecutor(1) as pool:
            elsewhere = pool.submit(nn.Linear, 2, 2).result()
    assert layer.weight.is_meta and not layer.bias.is_meta
    assert nn.parameter.is_lazy(lazy.weight) and not elsewhere.weight.is_meta
