"""One test for each private behaviour of torch that could change without any import failing."""

import sys
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import fxpipe
from fxpipe._torch import compat, patches, remote_parameters
from fxpipe.ir import sizes
from fxpipe.storage.local_shard import LocalShard


class Listening(compat.TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


def leaf(*shape):
    return torch.ones(shape or (2,), requires_grad=True)


def answer_inside(wrapper, question):
    """What `question()` returns in a function that `wrapper` is given to run."""
    answers = []

    def function(x):
        answers.append(question())
        return x.sin()

    wrapper(function)
    return answers[0]


# Modules


def test_the_call_override_replaces_hooks_and_forward():
    module, hooked = nn.Identity(), []
    module.register_forward_hook(lambda *_: hooked.append(True))
    setattr(module, compat.CALL_OVERRIDE, lambda x: "overridden")
    assert module(1) == "overridden" and not hooked
    assert compat.call_with_hooks(module, 1) == 1 and hooked


def test_global_hooks_are_kept_in_the_dictionaries_that_we_watch():
    registry = nn.modules.module
    assert not any(compat.GLOBAL_HOOKS)
    with (
        registry.register_module_forward_hook(print),
        registry.register_module_forward_pre_hook(print),
    ):
        assert all(compat.GLOBAL_HOOKS)


@pytest.mark.parametrize("kind", ["backward", "full_backward", "full_backward_pre"])
def test_a_modules_backward_hooks_are_seen(kind):
    module = nn.Identity()
    assert not compat.has_backward_hooks(module)
    getattr(module, f"register_{kind}_hook")(print)
    assert compat.has_backward_hooks(module)


def test_a_module_reads_its_weights_from_its_tables():
    module, weight, mean = nn.BatchNorm1d(2), leaf(), torch.ones(2)
    parameters, buffers = compat.weight_tables(module)
    parameters["weight"], buffers["running_mean"] = weight, mean
    assert module.weight is weight and module.running_mean is mean


def test_modules_that_share_members_have_one_state():
    source, module = nn.Module(), nn.Module()
    compat.share_members(module, source)
    source.child, source.scale = nn.Linear(1, 1), nn.Parameter(torch.ones(1))
    source.register_buffer("kept", torch.ones(1))
    source.register_buffer("scratch", torch.ones(1), persistent=False)
    assert set(module.state_dict()) == {"child.weight", "child.bias", "scale", "kept"}


# Autograd


def test_a_custom_function_is_told_from_no_grad_and_inference_mode():
    def in_custom_function(function):
        class Custom(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: function(x))

        Custom.apply(leaf())

    assert answer_inside(in_custom_function, compat.inside_custom_function)
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            assert not compat.inside_custom_function()


def test_each_checkpoint_is_a_region_of_its_own():
    def in_checkpoint(function):
        checkpoint(function, leaf(), use_reentrant=False)

    first, second = (answer_inside(in_checkpoint, compat.checkpoint_region) for _ in range(2))
    assert first is not None and second is not None and first is not second
    assert not answer_inside(in_checkpoint, compat.interceptors)
    with torch.autograd.graph.save_on_cpu():
        assert compat.checkpoint_region() is None


def test_only_the_users_modes_and_hooks_are_interceptors():
    def unchanged(tensor):
        return tensor

    with torch.autograd.graph.save_on_cpu():
        assert not compat.interceptors()
    with Listening() as mode, torch.autograd.graph.saved_tensors_hooks(unchanged, unchanged):
        assert compat.interceptors() == [mode, unchanged, unchanged]


@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
def test_a_tensors_gradient_hooks_are_seen(register):
    x = leaf()
    handle = getattr(x, register)(print)
    assert compat.has_gradient_hooks(x)
    handle.remove()
    assert not compat.has_gradient_hooks(x)


@pytest.mark.parametrize("retain", [False, True])
def test_back_propagate_accumulates_and_tells_whether_the_graph_is_kept(retain):
    x, seen = leaf(), []
    x.grad = torch.ones(2)
    x.register_hook(lambda grad: seen.append((compat.keeps_graph(), torch.is_grad_enabled())))
    compat.back_propagate((x * 3,), (torch.ones(2),), retain)
    assert x.grad.tolist() == [4, 4] and seen == [(retain, False)]


def test_a_queued_callback_runs_once_the_gradients_are_stored():
    x, seen = leaf(), []
    y = x * 3
    y.register_hook(lambda grad: compat.after_backward(lambda: seen.append(x.grad.tolist())))
    y.sum().backward()
    assert seen == [[3, 3]]


@pytest.mark.parametrize("question", [compat.inside_functorch, compat.being_recorded])
def test_function_transforms_are_seen(question):
    assert answer_inside(lambda function: torch.vmap(function)(leaf()), question)
    assert not question()


@pytest.mark.parametrize("context", [Listening, forward_ad.dual_level])
def test_dispatch_modes_and_forward_mode_autograd_record(context):
    with context():
        assert compat.being_recorded()


# Tensors and their storage


def test_views_share_their_bases_storage_and_version():
    base = torch.ones(4)
    view, before = base[1:], compat.version(base)
    view.add_(1)
    assert compat.version(base) == before + 1
    assert compat.storage_id(view) == compat.storage_id(base)
    assert compat.tensor_id(view) != compat.tensor_id(base)


def test_the_user_counter_counts_views():
    base = torch.ones(4)
    users = compat.user_counter(base)
    alone, view = users(), base[1:]
    assert users() == alone + 1
    del view
    assert users() == alone


def test_reading_dropped_storage_raises_our_message():
    x = torch.ones(4)
    compat.drop_storage(x, "It lives elsewhere")
    assert x.shape == (4,) and x.untyped_storage().nbytes() == 0
    with pytest.raises(RuntimeError, match="It lives elsewhere"):
        x.sum()


def test_swapping_contents_keeps_the_object_and_its_weak_references():
    parameter = nn.Parameter(torch.empty(2, device="meta"))
    reference = weakref.ref(parameter)
    compat.swap_contents(parameter, leaf())
    assert reference() is parameter and type(parameter) is nn.Parameter
    assert parameter.tolist() == [1, 1]


def test_the_factories_are_the_functions_that_take_a_default_device():
    assert {torch.zeros, torch.arange, torch.tensor, torch.randn} <= compat.factories()
    assert torch.zeros_like not in compat.factories()


def test_the_matcher_sees_all_but_a_tensors_memory():
    x = torch.ones(2, 2)
    matches = compat.tensor_matcher([x])
    assert matches(torch.zeros(2, 2))
    negated = torch._neg_view(x)
    for other in (x[:1], x.t(), x.double(), x.to("meta"), leaf(2, 2), negated):
        assert not matches(other)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_onednn_linear_reads_weights_of_any_layout():
    x, table = torch.randn(5, 4), torch.randn(8, 8)
    for weight in (table[:3, :4].contiguous(), table[:4, :3].contiguous().t(), table[::2, ::2]):
        torch.testing.assert_close(compat.onednn_linear(x, weight), x @ weight.t())


# Parameters that are spread over processes


@pytest.fixture
def held():
    parameter = nn.Parameter(torch.ones(2))
    parameter.grad = torch.ones(2)
    remote_parameters.make_local(parameter)
    return parameter


def test_optimizers_and_clipping_use_their_fast_kernels_on_held_parameters(held, monkeypatch):
    optimizers, utilities = sys.modules["torch.optim.optimizer"], torch.utils._foreach_utils
    for module in (optimizers, utilities):  # as if the CPU had those kernels
        monkeypatch.setattr(module, "_get_foreach_kernels_supported_devices", lambda: ["cpu"])
    assert optimizers._default_to_fused_or_foreach([held], differentiable=False) == (False, True)
    assert utilities._has_foreach_support([held], held.device)


def test_torchs_clipping_is_recognised_by_its_frame(held):
    with pytest.raises(RuntimeError, match=r"pipe\.clip_grad_norm_"):
        nn.utils.clip_grad_norm_([held], 1.0)
    nn.utils.clip_grad_value_([held], 0.5)
    assert held.grad.tolist() == [0.5, 0.5]


def test_torchs_scaler_is_recognised_by_its_frame(held):
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(torch.ones(()))
    with pytest.raises(RuntimeError, match=r"fxpipe\.GradScaler"):
        scaler.unscale_(torch.optim.SGD([held], lr=1))


@pytest.mark.parametrize("fused", [False, True])
def test_every_overflow_check_goes_through_our_scalers_override(held, fused):
    class Overflowing(fxpipe.GradScaler):
        def _unscale_grads_(self, *args):
            return {key: flag + 1 for key, flag in super()._unscale_grads_(*args).items()}

    scaler = Overflowing("cpu")
    scaler.scale(1.0)
    scaler.step(torch.optim.SGD([held], lr=1, fused=fused))
    assert held.tolist() == [1, 1] and compat.scaler_device(scaler) == "cpu"


def test_an_absent_parameter_answers_only_for_its_metadata(held):
    remote_parameters.make_remote(held, "It lives on rank 1", torch.device("cpu"))
    assert (held.shape, held.dtype, held.numel(), held.grad) == ((2,), torch.float32, 2, None)
    for read in (lambda: held.data, lambda: held + 1, held.tolist, held.double):
        with pytest.raises(RuntimeError, match="It lives on rank 1"):
            read()


@pytest.fixture
def last_of_two_ranks():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=1, world_size=2, store=FakeStore())
    yield dist.device_mesh.init_device_mesh("cpu", (2,))
    dist.destroy_process_group()


def test_a_dtensor_gives_its_offset_and_takes_another_local_tensor(last_of_two_ranks):
    from torch.distributed import tensor

    def sharded(whole):
        return tensor.distribute_tensor(
            whole, last_of_two_ranks, [tensor.Shard(0)], src_data_rank=None
        )

    dtensor = sharded(torch.zeros(5))
    compat.set_local(dtensor, sharded(torch.arange(5.0)))
    shard = LocalShard.of(dtensor)
    assert shard.values.tolist() == [3, 4] and list(shard.offset) == [3]


# Symbolic sizes


@pytest.fixture
def symbols():
    return sizes.SizeSymbols(limited=False)


def test_only_unbacked_symbols_are_named_as_depending_on_data(symbols):
    backed = [symbols.new(4, 0, 0), symbols.new_number(-3), symbols.new_number(0.5)]
    assert not sizes.depends_on_data(map(sizes.expression, backed))
    assert sizes.depends_on_data([sizes.expression(symbols.env.create_unbacked_symint())])


def test_equal_sizes_stay_apart_until_they_are_equated(symbols):
    a, b = (sizes.expression(symbols.new(4, index, 0)) for index in range(2))
    assert symbols.resolve(a) != symbols.resolve(b)
    symbols.equate(a, b)
    assert symbols.resolve(a) == symbols.resolve(b)


def test_a_branch_on_a_size_leaves_a_guard(symbols):
    size = symbols.new(4, 0, 0)
    assert size < 9
    (guard,) = symbols.env.guards
    name = sizes.expression(size).name
    assert [sizes.evaluate(guard.expr, {name: n}) for n in (8, 9)] == [True, False]


def test_reading_a_size_as_a_number_fixes_it(symbols):
    size = symbols.new(4, 0, 0)
    assert symbols.first_axis_is_symbolic
    assert int(size) == 4 and not symbols.first_axis_is_symbolic


def test_size_expressions_print_as_the_python_that_made_them(symbols):
    def formula(n):
        return torch.sym_max((3 - n) // 2, -4) + n % 3

    size = symbols.new(6, 0, 0)
    name, expr = sizes.expression(size).name, sizes.expression(formula(size))
    assert all(sizes.evaluate(expr, {name: n}) == formula(n) for n in range(2, 20))


def test_fake_tensors_refuse_to_give_values(symbols):
    with symbols.fake_mode, pytest.raises(compat.DataDependentOutputException):
        torch.ones(2).sum().item()


# Random numbers


def test_a_checkpoint_saves_and_restores_the_generator_that_we_choose():
    generator, untouched = torch.Generator().manual_seed(1), torch.get_rng_state()
    x = leaf()
    patches.set_default_generator(generator)
    try:
        y = checkpoint(lambda x: x * torch.rand(2, generator=generator), x, use_reentrant=False)
        y.sum().backward()
    finally:
        patches.set_default_generator(torch.default_generator)
    assert torch.equal(x.grad, y) and torch.equal(torch.get_rng_state(), untouched)
