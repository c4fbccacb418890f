"""The simulated devices compute what the CPU does, and offer what code written for CUDA needs."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests import simulated
from tests.compare import assert_close, assert_same_state
from tests.models import Language, tokens
from tests.simulated.pools import in_simulation


@pytest.mark.parametrize("options", [dict(foreach=True), dict(fused=True)])
@in_simulation
def test_training_matches_the_cpu(options):
    twin = Language()
    model = copy.deepcopy(twin).to("sim:2")
    optimizers = [torch.optim.AdamW(each.parameters(), **options) for each in (model, twin)]
    scaler, batch = torch.amp.GradScaler("sim"), tokens("cpu")
    for _ in range(2):
        scaler.scale(model(*(tensor.to("sim:2") for tensor in batch))).backward()
        scaler.unscale_(optimizers[0])
        twin(*batch).backward()
        assert_same_state(model, twin)
        scaler.step(optimizers[0])
        scaler.update()
        optimizers[1].step()
        model.zero_grad()
        twin.zero_grad()
    assert_close(dict(model.state_dict()), dict(twin.state_dict()))


@pytest.mark.parametrize("layer", ["Conv1d", "BatchNorm1d", "LSTM", "GRU"])
@in_simulation
def test_layers_that_torch_dispatches_by_device_match_the_cpu(layer):
    sizes = dict(Conv1d=(4, 4, 3), BatchNorm1d=(4,), LSTM=(6, 5), GRU=(6, 5))[layer]
    twin, x = getattr(nn, layer)(*sizes), torch.randn(3, 4, 6)
    model = copy.deepcopy(twin).to("sim:1")
    found, expected = model(x.to("sim:1")), twin(x)
    assert_close(found, expected)
    found[0].sin().sum().backward()
    expected[0].sin().sum().backward()
    assert_same_state(model, twin)


@in_simulation
def test_sparse_gradients_match_the_cpu():
    twin, ids = nn.Embedding(6, 3, sparse=True), torch.tensor([1, 4, 1])
    model = copy.deepcopy(twin).to("sim:1")
    for _ in range(2):
        model(ids.to("sim:1")).square().sum().backward()
        twin(ids).square().sum().backward()
    assert model.weight.grad.is_sparse and model.weight.grad.device == model.weight.device
    assert_same_state(model, twin)
    assert_close(model.weight.to_sparse(1).to_dense(), twin.weight)


@in_simulation
def test_attention_is_fused():
    x = torch.randn(2, 2, 5, 8)
    q = x.to("sim:1").requires_grad_()
    found = F.scaled_dot_product_attention(q, q, q, is_causal=True)
    assert "Flash" in found.grad_fn.name()
    assert_close(found, F.scaled_dot_product_attention(x, x, x, is_causal=True))


@in_simulation
def test_autocast_follows_cudas_policies():
    layer, x = nn.Linear(4, 4, device="sim:1"), torch.randn(2, 4, device="sim:1")
    with torch.autocast("sim", torch.bfloat16):
        y = layer(x)
        assert y.dtype == y.relu().dtype == torch.addcmul(y, y, y).dtype == torch.bfloat16
        assert y.exp().dtype == y.softmax(-1).dtype == y.sum().dtype == torch.float32
        assert torch.dot(x[0], y[0]).dtype == torch.float32
        assert (x.double() @ x.double().T).dtype == torch.float64
        assert (x.cpu() @ x.cpu().T).dtype == torch.float32
    y.sum().backward()
    assert layer.weight.grad.dtype == torch.float32


@in_simulation
def test_each_device_has_its_own_generator():
    def draw(device):
        return F.dropout(torch.rand(64, device=device)).tolist()

    host, state = torch.get_rng_state(), torch.sim.get_rng_state("sim:1")
    first, second = draw("sim:1"), draw("sim:1")
    assert first != second and draw("sim:2") == first
    torch.sim.set_rng_state(state, "sim:1")
    assert draw("sim:1") == first and torch.equal(torch.get_rng_state(), host)
    own = [torch.Generator("sim:1").manual_seed(5) for _ in range(2)]
    assert torch.equal(*(torch.randn(4, device="sim:1", generator=each) for each in own))


@in_simulation
def test_a_storage_can_be_freed_and_grown_again():
    x = torch.arange(256.0, device="sim:1")
    view, storage, before = x[:4], x.untyped_storage(), torch.sim.memory_allocated(1)
    storage.resize_(2048)
    assert view.tolist() == [0, 1, 2, 3]
    storage.resize_(0)
    assert torch.sim.memory_allocated(1) == before - 1024
    with pytest.raises(RuntimeError, match="Illegal memory access"):
        view.sum()
    storage.resize_(1024)
    x.fill_(7)
    assert view.tolist() == [7] * 4 and storage.device == torch.device("sim:1")


@in_simulation
def test_memory_runs_out():
    def allocate(mebibytes):
        return torch.empty(mebibytes << 20, dtype=torch.uint8, device="sim:3")

    base = torch.sim.memory_allocated(3)
    with simulated.limit_memory(base + (10 << 20), taken=2 << 20):
        torch.sim.reset_peak_memory_stats(3)
        x = allocate(5)
        assert torch.sim.mem_get_info(3) == (3 << 20, base + (10 << 20))
        with pytest.raises(torch.OutOfMemoryError):
            x.neg()
        del x
        with torch.sim.stream(torch.Stream("sim:3")):
            allocate(2)  # cannot take what is cached for the default stream
        assert torch.accelerator.memory_reserved(3) == base + (7 << 20)
        allocate(8)  # fits once the caches are emptied
        assert torch.accelerator.max_memory_allocated(3) == base + (8 << 20)
        assert torch.accelerator.memory_allocated(3) == base
    assert torch.sim.get_device_properties(3).total_memory == 80 << 30


@in_simulation
def test_events_keep_the_order_of_time():
    start, end = (torch.Event("sim:1", enable_timing=True) for _ in range(2))
    for event in (start, end):
        event.record(torch.sim.current_stream(1))
    end.synchronize()
    assert start.elapsed_time(end) == -end.elapsed_time(start) > 0


@in_simulation
def test_transformers_generates_as_on_the_cpu():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=64, n_embd=16, n_layer=1, n_head=2)
    model, prompt = transformers.GPT2LMHeadModel(config).eval(), torch.randint(64, (2, 4))
    expected = model.generate(prompt, max_new_tokens=3)
    assert_close(model.to("sim:1").generate(prompt.to("sim:1"), max_new_tokens=3), expected)
