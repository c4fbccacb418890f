"""Loading, saving and loss scaling with a process for each rank."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

from fxpipe import GradScaler, LayerSpec, auto_pipeline
from fxpipe._torch.remote_parameters import is_remote
from tests.compare import assert_close, assert_same_state, assert_same_weights, check_step, square
from tests.models import Language, Net, rows
from tests.ranks import on_ranks, rank
from tests.storage.support import (
    assert_equal,
    batch,
    hugging_face,
    on_meta,
    start,
    text,
    train,
    unsplit,
)
from tests.transformer import PLAN, Transformer


def train_and_save(path, **options):
    pipe, optimizer = start(**options)
    train(pipe, optimizer, range(2))
    pipe.save(path, optimizer, extra=rank())
    assert pipe.load(path, optimizer) == rank()


def resume(path, meta=False, **options):
    pipe, optimizer = start(1, partial(on_meta, Language) if meta else Language, **options)
    pipe.load(path, optimizer)
    if meta:  # Saving again removes the files that were loaded.
        pipe.save(path, optimizer)
        pipe.load(path, optimizer)
        pipe.save(path, optimizer)
    train(pipe, optimizer, [2])
    assert set(optimizer.state) == {p for p in pipe.parameters() if not is_remote(p)}
    assert_close(dict(pipe.full_state_dict()), unsplit(3))


def test_adam_saved_on_four_ranks_resumes_on_two_and_on_one(tmp_path):
    on_ranks(4, train_and_save, tmp_path)
    on_ranks(2, resume, tmp_path)
    on_ranks(2, resume, tmp_path, example_args=batch(0))
    resume(tmp_path, devices=1)
    on_ranks(2, resume, tmp_path, meta=True)


SHARDED = dict(data_parallel=2, fsdp=True, example_args=batch(0))


@pytest.mark.slow
def test_a_run_moves_between_sharded_and_plain_layouts(tmp_path):
    on_ranks(4, train_and_save, tmp_path, **SHARDED)
    resume(tmp_path, devices=2)
    on_ranks(2, resume, tmp_path, meta=True)
    on_ranks(4, resume, tmp_path, meta=True, **SHARDED)


def shard_unevenly(path):
    """Four shards of the head's three rows, one of them empty."""
    twin, x = Net(), rows()
    options = dict(loss_fn=square, data_parallel=4, fsdp=True)
    pipe = auto_pipeline(on_meta(Net), x, weights=twin.state_dict(), **options)
    optimizer, scaler = torch.optim.Adam(pipe.parameters()), GradScaler("cpu")
    check_step(pipe, twin, x)
    if rank() == 1:
        pipe.head.bias.grad.to_local().fill_(torch.inf)
    scaler.scale(1)
    scaler.step(optimizer)
    assert not optimizer.state
    pipe.save(path)
    (other := auto_pipeline(Net(), x, **options)).load(path)
    assert_equal(other.full_state_dict(), twin.state_dict())


def test_uneven_shards_load_save_and_skip_a_step(tmp_path):
    on_ranks(4, shard_unevenly, tmp_path)


def move_between_tensor_layouts(path):
    """A tensor rank has 13 rows of the embedding, which two replicas shard unevenly."""
    twin, ids = Transformer(vocab=26), batch(0)
    plain = torch.optim.Adam(twin.parameters(), 0.01)
    sharded = dict(data_parallel=2, fsdp=True)
    for step, layout in enumerate([sharded, {}, sharded]):
        model, weights = on_meta(Transformer, vocab=26), None if step else twin.state_dict()
        pipe = auto_pipeline(model, ids, weights=weights, tensor_parallel=2, tp_plan=PLAN, **layout)
        optimizer = torch.optim.Adam(pipe.parameters(), 0.01)
        if step:
            pipe.load(path, optimizer)
        pipe.train_step(*ids, loss_scale=(scaler := GradScaler("cpu")))
        scaler.step(optimizer)
        twin(*ids).backward()
        plain.step()
        plain.zero_grad()
        pipe.save(path, optimizer)
        saved = auto_pipeline(Transformer(vocab=26), weights=path)
        assert_same_weights(pipe, twin)
        assert_same_weights(saved, twin)


@pytest.mark.slow
def test_tensor_parallel_pieces_load_and_resume(tmp_path):
    on_ranks(4, move_between_tensor_layouts, tmp_path)


def repeat_with_dropout(path):
    def begin():
        model = Net(block=lambda: nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout()))
        return auto_pipeline(model, loss_fn=square)

    (first := begin()).train_step(rows())
    first.save(path)
    expected = first.train_step(rows())
    (second := begin()).load(path)
    assert second.train_step(rows()) == expected
    assert_equal(second.full_state_dict(), first.full_state_dict())


def test_random_state_and_buffers_resume(tmp_path):
    on_ranks(2, repeat_with_dropout, tmp_path)


def refuse_together(path):
    pipe, optimizer = start(1, example_args=batch(0))
    before = copy.deepcopy(pipe.state_dict())
    with pytest.raises(ValueError, match="fails its checksum"):
        pipe.load(path, optimizer)
    assert_equal(pipe.state_dict(), before)
    with pytest.raises(TypeError, match="extra"):
        pipe.save(path, extra=(lambda: 0) if rank() else 0)
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        pipe.load(path / "nowhere")
    pipe.train_step(*batch(0))


def test_what_one_rank_refuses_all_do(tmp_path):
    on_ranks(2, train_and_save, tmp_path)
    file = max(tmp_path.glob("*/model/*"))
    file.write_bytes(file.read_bytes()[:-8] + bytes(8))
    on_ranks(2, refuse_together, tmp_path)


def load_and_write(kind, path, **options):
    import transformers

    twin = transformers.AutoModelForCausalLM.from_pretrained(path)
    pipe = auto_pipeline(hugging_face(kind, "meta"), weights=path, microbatches=2, **options)
    pipe.save_pretrained(path / "early")
    (expected := twin(**text()).loss).backward()
    assert_close(pipe.train_step(**text()), expected)
    assert_same_state(pipe, twin)
    assert any(map(is_remote, pipe.parameters()))
    pipe.save_pretrained(path)


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
@pytest.mark.sweep
def test_from_a_hugging_face_folder_and_back(tmp_path, kind):
    (twin := hugging_face(kind)).save_pretrained(tmp_path)
    on_ranks(2, load_and_write, kind, tmp_path)
    for path in (tmp_path, tmp_path / "early"):
        assert len(list(path.glob("*.safetensors"))) > 1
        assert not (path / "model.safetensors").exists()
        assert_equal(type(twin).from_pretrained(path).state_dict(), twin.state_dict())


def save_adapters(path):
    import peft

    config = peft.LoraConfig(r=2, init_lora_weights=False, target_modules=["q_proj", "v_proj"])
    twin = copy.deepcopy(model := peft.get_peft_model(hugging_face(), config))
    auto_pipeline(model, example_kwargs=text()).save_pretrained(path)
    torch.manual_seed(0)
    loaded = peft.PeftModel.from_pretrained(hugging_face(), path)
    assert_equal(loaded.state_dict(), twin.state_dict())


def test_adapters_are_saved_as_peft_saves_them(tmp_path):
    on_ranks(2, save_adapters, tmp_path)


class Noted(nn.Linear):
    def __init__(self, index, built):
        super().__init__(8, 8, dtype=torch.float64)
        if not self.weight.is_meta:
            built.append(index)


def from_scratch(seeded, **options):
    torch.manual_seed(0 if seeded else rank())
    built, x = [], torch.ones(4, 8, dtype=torch.float64)
    specs = [LayerSpec(Noted, index, built) for index in range(4)]
    pipes = [auto_pipeline(specs, x, partition="uniform", **options)]
    pipes.append(auto_pipeline(on_meta(Net), x, **options))
    return built, [{k: t.tolist() for k, t in pipe.full_state_dict().items()} for pipe in pipes]


def test_a_seed_gives_the_same_weights_on_any_layout():
    _, expected = from_scratch(True, devices=3)
    assert on_ranks(2, from_scratch, False) == [([0, 1], expected), ([2, 3], expected)]
    sharded = on_ranks(4, from_scratch, False, data_parallel=2, fsdp=True)
    assert sharded == [([0, 1], expected)] * 2 + [([2, 3], expected)] * 2


def step_in_half_precision(device, dtype, fused):
    """An overflow that only the last rank can see, between two ordinary steps."""
    twin, kind = copy.deepcopy(model := Net().float().to(device)), torch.device(device).type
    pipe = auto_pipeline(model, devices=[device] * 4, loss_fn=square, microbatches=2)
    optimizer, plain = (torch.optim.SGD(m.parameters(), 0.5, fused=fused) for m in (pipe, twin))
    scaler, stock = GradScaler(kind, 1024.0), torch.amp.GradScaler(kind, 1024.0)
    for step in range(3):
        x, before = rows(device).float(), copy.deepcopy(pipe.state_dict())
        with torch.autocast(kind, dtype):
            expected, output = square(twin(x)), pipe(x)
            assert output.dtype == dtype
            if step:
                pipe.train_step(x, loss_scale=scaler.scale(0.5))
                pipe.train_step(x, loss_scale=scaler.scale(0.5))
        if not step:
            scaler.scale(square(output)).backward()
        stock.scale(expected).backward()
        for module in (pipe, twin) if step == 1 else ():
            if module.head.bias.grad is not None:
                module.head.bias.grad[0] = torch.inf
        for each, its_optimizer in ((scaler, optimizer), (stock, plain)):
            each.step(its_optimizer)
            each.update()
            its_optimizer.zero_grad()
        unchanged = [torch.equal(before[name], now) for name, now in pipe.state_dict().items()]
        assert unchanged and set(unchanged) == {step == 1}
        assert scaler.get_scale() == stock.get_scale() == (512 if step else 1024)
    assert_close(dict(pipe.full_state_dict()), dict(twin.state_dict()), 2 * torch.finfo(dtype).eps)


@pytest.mark.parametrize(("dtype", "fused"), [(torch.float16, False), (torch.bfloat16, True)])
@pytest.mark.sweep
def test_an_overflow_on_one_rank_skips_the_step_on_all(device, dtype, fused):
    on_ranks(4, step_in_half_precision, device, dtype, fused)
    step_in_half_precision(device, dtype, fused)


def step_with_a_stock_scaler():
    pipe = auto_pipeline(Net().float(), devices=["cpu"] * 2, loss_fn=square)
    optimizer, scaler = (
        torch.optim.SGD(pipe.parameters(), 0.1),
        torch.amp.GradScaler("cpu", 2.0**40),
    )
    before = copy.deepcopy(pipe.full_state_dict())
    with torch.autocast("cpu", torch.float16):
        pipe.train_step(rows().float(), loss_scale=scaler)
    scaler.step(optimizer)
    scaler.update()
    assert_equal(pipe.full_state_dict(), before)
    assert scaler.get_scale() == 2.0**39


def refuse_a_stock_scaler():
    with pytest.raises(RuntimeError, match=r"fxpipe\.GradScaler"):
        step_with_a_stock_scaler()


def test_a_stock_scaler_works_in_one_process_only():
    step_with_a_stock_scaler()
    on_ranks(2, refuse_a_stock_scaler)
