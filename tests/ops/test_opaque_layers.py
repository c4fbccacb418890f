"""Experts' weight gradients are deferred, and costed, like any other layer's."""

import pytest
import torch
import torch.nn.functional as F

from fxpipe import make_plan, ops
from fxpipe._torch.rng import StepSeed
from fxpipe.ops.opaque_layers import DeferringProducts
from fxpipe.partition.hardware.devices import Cluster, Device
from tests.compare import assert_close, check_step, split

transformers = pytest.importorskip("transformers")

IDS = [2, 0, 2, 1]
PRODUCTS = {
    "linear": lambda x, w: F.linear(x, w[1], w[0, 0]),
    "a tensor as the index": lambda x, w: x @ w[torch.tensor(2)],
    "transposed twice": lambda x, w: x.flatten(0, 1).mm(w[0].t().T),
    "addmm": lambda x, w: torch.addmm(x[0, 0], x[1], w[-1]),
    "the whole stack": lambda x, w: torch.bmm(x[:3], w.mT),
    "gathered": lambda x, w: torch.bmm(x, w[torch.tensor(IDS)]),
    "gathered, on the left": lambda x, w: torch.bmm(w[torch.tensor(IDS)], x.mT).add_(1),
}


def second_order(x, w):
    (slope,) = torch.autograd.grad((x @ w[0]).tanh().sum(), x, create_graph=True)
    return slope


NOT_DEFERRED = {"written": lambda x, w: torch.bmm(x, w[torch.tensor(IDS)].mul_(2))}


@pytest.mark.parametrize("product", [*PRODUCTS.values(), *NOT_DEFERRED.values(), second_order])
@pytest.mark.parametrize("casts", [False, True])
def test_products_give_autograds_gradients(product, casts, device):
    x, weight = torch.randn(4, 5, 8).to(device), torch.randn(3, 8, 8).to(device)
    expected, found = ([t.clone().requires_grad_() for t in (x, weight)] for _ in range(2))
    context = ops.StageContext(StepSeed(), x.device, deferred_grads=[])
    with torch.autocast(x.device.type, torch.bfloat16, enabled=casts):
        plain = product(*expected)
        with DeferringProducts(found[1:]):
            result = product(*found)
    plain.square().sum().backward()
    with ops.use_context(context), torch.autograd.set_multithreading_enabled(False):
        result.square().sum().backward()
    assert bool(context.deferred_grads) == (product not in NOT_DEFERRED.values())
    with torch.no_grad():
        ops.compute_weight_grads(context.deferred_grads)
    assert torch.equal(result, plain)
    assert_close([t.grad for t in found], [t.grad for t in expected], 2**-6 if casts else None)


def mixtral(form, width=32, inner=48):
    config = transformers.MixtralConfig(
        vocab_size=64,
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        num_local_experts=4,
        experts_implementation=form,
        use_cache=False,
    )
    return transformers.MixtralForCausalLM(config)


@pytest.mark.parametrize(
    ("form", "checkpoints"), [("eager", False), ("batched_mm", False), ("grouped_mm", True)]
)
@pytest.mark.sweep
def test_a_zero_bubble_schedule_defers_the_experts(form, checkpoints, device, monkeypatch):
    deferred, compute = set(), ops.compute_weight_grads

    def note(parts):
        deferred.update(part.weight.data_ptr() for part in parts if part.weight.dim() == 3)
        compute(parts)

    monkeypatch.setattr(ops, "compute_weight_grads", note)
    model, ids = mixtral(form), torch.randint(64, (4, 6)).to(device)
    if checkpoints:
        model.gradient_checkpointing_enable()
    pipe, twin = split(model, device, ranks=2, microbatches=2, schedule="zb-h1")
    check_step(pipe, twin, input_ids=ids, labels=ids, loss_fn=lambda output: output.loss)
    assert len(deferred) == 4  # two stacks in each layer


@pytest.mark.slow
@pytest.mark.parametrize("form", ["eager", "grouped_mm"])
def test_experts_cost_their_flops(form):
    width, inner, tokens, rate = 1024, 8192, 2**14, 1e9
    device = Device("slow", 2**40, {"float32": rate}, 1e15, 1e-12, efficiency=1)
    with torch.device("meta"):
        model = mixtral(form, width, inner)
    model.requires_grad_(False).model.layers[0].mlp.experts.requires_grad_()
    ids = torch.zeros(8, tokens // 8, dtype=torch.long)
    plan = make_plan(
        model,
        example_kwargs=dict(input_ids=ids, labels=ids),
        devices=Cluster((device,) * 4),
        split_at=["model.layers.0.mlp.experts", "model.layers.1", "lm_head"],
        microbatches=1,
        schedule="zb-h1",
    )
    one_pass = 2 * tokens * 2 * 3 * width * inner / rate  # two experts of three matrices a token
    kinds = [action.kind for action in plan.actions[1]]
    log = plan.forecast.log[1]
    seconds = [(end - start) / 1e9 for start, end in zip(log[::3], log[1::3], strict=True)]
    assert kinds == ["F", "I", "W"] and seconds == pytest.approx([one_pass] * 3, rel=0.02)
