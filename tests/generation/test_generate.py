"""`pipe.generate` beside the unsplit model's, in one process and in several."""

import copy

import pytest
import torch
import transformers

from fxpipe import RankFailure, auto_pipeline
from fxpipe.generation.multi_device import across_devices
from fxpipe.generation.placed_blocks import place_blocks
from tests.compare import assert_close
from tests.generation.support import DESIGNS, Recorder, language_model, prompts
from tests.ranks import on_ranks, rank

MODES = [dict(), dict(num_beams=3), dict(use_cache=False)]
SAMPLING = dict(do_sample=True, top_k=20, num_return_sequences=2)  # the same for every design


def pair(design, devices):
    model, cut = language_model(design)
    twin = copy.deepcopy(model)
    return auto_pipeline(model, devices=devices, **cut), twin


def check(pipe, twin, batch, **options):
    """The tokens and the logits behind them, from the same random state."""
    options = dict(max_new_tokens=4, return_dict_in_generate=True, output_logits=True) | options
    results = []
    for model in (twin, pipe):
        torch.manual_seed(1)
        results.append(model.generate(**batch, **options))
    expected, found = results
    assert_close(found.sequences, expected.sequences)
    assert_close(found.logits, expected.logits)
    return found, expected


def generate_in_every_mode(design, devices):
    pipe, twin = pair(design, devices)
    twin.to(devices[0])
    for mode in [*MODES, SAMPLING] if design == "llama" else MODES:
        found, _ = check(pipe, twin, prompts(devices[0]), **mode)
    assert pipe.traces == 1
    return found.sequences.tolist()


def test_one_process_matches_the_unsplit_model(device):
    generate_in_every_mode("llama", [device] * 2)


@pytest.mark.skipif(not torch.accelerator.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("design", DESIGNS)
def test_each_device_keeps_its_own_layers_of_the_cache(design):
    devices = ["cpu", f"{torch.accelerator.current_accelerator().type}:0"]
    generate_in_every_mode(design, devices)
    pipe, twin = pair(design, devices[::-1])
    found, _ = check(pipe, twin, prompts())
    cache = next(item for item in found.values() if isinstance(item, transformers.Cache))
    if design == "llama":
        assert [layer.keys.is_cpu for layer in cache.layers] == [False, False, False, True]
    assert len({parameter.device for parameter in pipe.parameters()}) == 2


def test_blocks_run_on_their_own_devices():
    """The meta device serves as the second one."""
    model, _ = language_model("gpt2")
    for module in (model.transformer.h[1].mlp, *model.transformer.h[2:]):
        module.to("meta")
    blocks = place_blocks(model, {name: int(p.is_meta) for name, p in model.named_parameters()})
    before = list(model.parameters())
    cache = transformers.DynamicCache(config=model.config)
    with across_devices(blocks[:-2], [torch.device("cpu"), torch.device("meta")]):
        hidden = torch.randn(2, 5, 16)
        for block in model.transformer.h:
            hidden = block(hidden, cache)
    assert [layer.keys.is_meta for layer in cache.layers] == [False, True, True, True]
    assert all(old is new for old, new in zip(before, model.parameters(), strict=True))


@pytest.mark.parametrize("design", DESIGNS)
@pytest.mark.sweep
def test_processes_match_the_unsplit_model(design, device):
    first, second = on_ranks(2, generate_in_every_mode, design, [device] * 2)
    assert first == second


def keep_to_own_layers():
    pipe, twin = pair("llama", 2)
    batch = prompts()
    found, expected = check(pipe, twin, batch, output_hidden_states=True)
    assert_close(found.hidden_states, expected.hidden_states)
    key = next(key for key, item in found.items() if isinstance(item, transformers.Cache))
    own = [layer.keys.shape[-1] > 1 for layer in found[key].layers]
    assert own == [rank() == 0] * 3 + [rank() == 1]

    # A conversation goes on from the cache, and training from where it was.
    ids = torch.cat([found.sequences, torch.full((3, 2), 9)], 1)
    mask = torch.cat([batch["attention_mask"], torch.ones_like(ids[:, 7:])], 1)
    more = dict(input_ids=ids, attention_mask=mask, max_new_tokens=4)
    assert_close(pipe.generate(**more, **{key: found[key]}), twin.generate(**more))
    assert_close(pipe.train_step(ids, labels=ids), twin(ids, labels=ids).loss)
    check(pipe, twin, batch, cache_implementation="static")
    check(pipe, twin, prompts(lengths=[9]), prompt_lookup_num_tokens=3, max_new_tokens=8)


def test_each_process_keeps_only_its_own_layers_of_the_cache():
    on_ranks(2, keep_to_own_layers)


def generate_on_a_mesh(**sizes):
    model, _ = language_model("llama", num_key_value_heads=2)
    twin, ids = copy.deepcopy(model), prompts(lengths=[6, 6])["input_ids"]
    pipe = auto_pipeline(model, example_kwargs=dict(input_ids=ids, labels=ids), **sizes)
    check(pipe, twin, prompts(lengths=[5, 3 + pipe.data_rank]), max_new_tokens=3 + pipe.data_rank)


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [{}, dict(data_parallel=2, fsdp=True), dict(tensor_parallel=2)])
def test_four_ranks_in_any_arrangement(sizes):
    on_ranks(4, generate_on_a_mesh, **sizes)


def differ_between_ranks():
    model, cut = language_model("gpt2")
    pipe, batch = auto_pipeline(model.train(), devices=2, **cut), prompts(lengths=[4])
    torch.manual_seed(rank())
    options = dict(do_sample=True, min_new_tokens=20, max_new_tokens=20)
    streamer = Recorder()
    if rank() == 1:
        options |= dict(streamer=streamer, stopping_criteria=[lambda ids, _: ids.shape[1] == 10])
    tokens = pipe.generate(**batch, **options)
    assert tokens.shape == (1, 10)
    assert rank() == 0 or (streamer.ended and streamer.tokens == tokens[0].tolist())
    assert pipe.generate(**batch, max_new_tokens=20, max_time=1e-9).shape == (1, 5)

    with pytest.raises(ValueError, match="different batches"):
        pipe.generate(**prompts(lengths=[4 + rank()]))
    return tokens.tolist()


def test_processes_agree_despite_dropout_other_seeds_and_one_sided_criteria():
    first, second = on_ranks(2, differ_between_ranks)
    assert first == second


def test_a_model_that_cannot_generate_gives_a_pipeline_that_cannot():
    assert not hasattr(auto_pipeline(torch.nn.Linear(2, 2)), "generate")


def fail_on_one_rank(backend):
    model, cut = language_model("gpt2")
    twin, batch = copy.deepcopy(model), prompts()
    pipe, tokens = auto_pipeline(model, devices=2, backend=backend, **cut), iter(range(3, -1, -1))
    processors = [lambda ids, scores: scores * (1 / next(tokens) if rank() == 1 else 1)]
    with pytest.raises(RankFailure if rank() == 0 else ZeroDivisionError, match="division by zero"):
        pipe.generate(**batch, min_new_tokens=8, max_new_tokens=8, logits_processor=processors)
    check(pipe, twin, batch)

    ends_at_once = [lambda ids, scores: scores.index_fill(1, torch.tensor(2), 1e9)]
    with pytest.raises(ValueError, match="chose different tokens"):
        pipe.generate(**batch, max_new_tokens=8, logits_processor=ends_at_once * rank())


@pytest.mark.parametrize("backend", [None, "gloo"])
@pytest.mark.sweep
def test_a_failure_between_tokens_reaches_every_rank_and_the_next_call_works(backend):
    on_ranks(2, fail_on_one_rank, backend)
