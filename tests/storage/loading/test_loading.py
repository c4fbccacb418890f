"""A model on the meta device gets its values from files, or from its own initialisers."""

import math
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

from fxpipe import Weights, auto_pipeline
from fxpipe.storage import weight_files
from fxpipe.storage.loading.weight_loader import WeightLoader
from tests.compare import assert_close, assert_same_state, square
from tests.models import Language, Net, rows
from tests.storage.support import assert_equal, hugging_face, on_meta, tensors, text


def loaded(model, weights=None):
    return tensors(auto_pipeline(model, weights=weights, devices=["cpu"] * 2))


def stored(folder, state):
    save_file({key: item.clone() for key, item in state.items()}, folder / "weights.safetensors")
    return folder / "weights.safetensors"


def test_a_meta_model_trains_like_the_model_that_was_saved(tmp_path, device):
    twin, model = hugging_face(), hugging_face(device="meta")
    twin.save_pretrained(tmp_path, max_shard_size="2KB")
    parameters = list(model.parameters())
    pipe = auto_pipeline(
        model, example_kwargs=text(), weights=tmp_path, devices=[device] * 2, microbatches=2
    )
    assert_equal(tensors(pipe), tensors(twin))
    assert all(a is b for a, b in zip(parameters, pipe.parameters(), strict=True))
    (expected := twin(**text()).loss).backward()
    assert_close(pipe.train_step(**text()), expected)
    assert_same_state(pipe, twin)


def test_keys_are_converted_as_from_pretrained_does(tmp_path):
    twin = hugging_face("mixtral")
    twin.save_pretrained(tmp_path)
    assert any(".experts.10." in key for key in load_file(tmp_path / "model.safetensors"))
    assert_equal(loaded(hugging_face("mixtral", "meta"), tmp_path), tensors(twin))


def test_an_old_file_of_the_base_model(tmp_path):
    twin = hugging_face("gpt2")
    state = twin.transformer.state_dict() | {"h.0.attn.bias": torch.ones(1, 1, 16, 16)}
    torch.save(state, tmp_path / "pytorch_model.bin")
    assert_equal(loaded(hugging_face("gpt2", "meta"), tmp_path), tensors(twin))


def test_legacy_names_and_another_tasks_head(tmp_path):
    twin = hugging_face("bert", auto="AutoModelForPreTraining")
    state = {
        key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): item + 1
        for key, item in twin.state_dict().items()
    }
    path = stored(tmp_path, state)
    with pytest.warns(match="no use for cls.predictions.bias"):
        found = loaded(hugging_face("bert", "meta", "AutoModel"), path)
    expected = {name: p + 1 for name, p in twin.bert.named_parameters()}
    assert_equal(found, expected | dict(twin.bert.named_buffers()))


def test_a_head_that_was_trained_apart_is_untied(tmp_path):
    (twin := hugging_face(tie_word_embeddings=False)).save_pretrained(tmp_path)
    with pytest.warns(match="lm_head.weight is tied"):
        assert_equal(loaded(hugging_face(device="meta"), tmp_path), tensors(twin))


def test_a_new_head_is_initialised_only_when_asked(tmp_path):
    (twin := hugging_face()).save_pretrained(tmp_path)
    model = hugging_face(device="meta", auto="AutoModelForSequenceClassification")
    with pytest.raises(ValueError, match=r"lack score\.weight.*fresh="):
        loaded(model, tmp_path)
    assert 0.005 < loaded(model, Weights(tmp_path, fresh="score"))["score.weight"].std() < 0.05
    assert_equal(tensors(model.model), tensors(twin.model))


def test_lora_starts_from_the_base_models_files(tmp_path):
    import peft

    (twin := hugging_face()).save_pretrained(tmp_path)
    model = peft.get_peft_model(hugging_face(device="meta"), peft.LoraConfig(r=2))
    found = loaded(model, tmp_path)
    assert all(p.any() == ("lora_A" in name) for name, p in found.items() if "lora" in name)
    assert_close(model(**text()).logits, twin(**text()).logits)


def test_a_model_from_init_empty_weights_is_tied_again(tmp_path):
    from accelerate import init_empty_weights

    (twin := hugging_face()).save_pretrained(tmp_path)
    with init_empty_weights():
        model = transformers.AutoModelForCausalLM.from_config(twin.config)
    assert_equal(loaded(model, tmp_path), tensors(twin))


def test_only_the_shards_that_are_needed_are_fetched(tmp_path, monkeypatch):
    import huggingface_hub as hub

    (twin := hugging_face()).save_pretrained(tmp_path, max_shard_size="1KB")
    fetched = []

    def download(name, file, revision):
        if not (tmp_path / file).exists():
            raise hub.errors.LocalEntryNotFoundError(file)
        fetched.append(file)
        return tmp_path / file

    monkeypatch.setattr(hub, "hf_hub_download", download)
    model = hugging_face(device="meta")
    WeightLoader(model, "someone/tiny", 0).fill({"model.norm.weight": torch.device("cpu")})
    assert torch.equal(model.model.norm.weight, twin.model.norm.weight)
    assert len(fetched) == 2 < len(list(tmp_path.glob("*.safetensors")))


@pytest.mark.parametrize("build", [Language, lambda: on_meta(Language)])
def test_other_dtypes_and_either_name_of_a_tied_weight(tmp_path, monkeypatch, build):
    monkeypatch.setattr(weight_files, "_MAPPED", 40)
    twin = Language().bfloat16()
    state = {key: item for key, item in twin.state_dict().items() if key != "embed.weight"}
    assert_equal(loaded(build(), stored(tmp_path, state)), tensors(twin.double()))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("blocks.2.bias"), "lack blocks.2.bias"),
        (lambda state: state.update(extra=torch.ones(1)), "no place for extra"),
        (lambda state: state.update({"blocks.1.bias": torch.ones(1)}), "1.bias is float32[1]"),
        (lambda state: state.update({"blocks.1.bias": torch.arange(8)}), "1.bias is int64[8]"),
        (lambda state: state.update({"head.weight": -state["head.weight"]}), "weight is tied"),
    ],
)
def test_weights_that_do_not_fit_are_named(tmp_path, change, message):
    change(state := Language().state_dict())
    model = on_meta(Language)
    with pytest.raises(ValueError, match=re.escape(message)):
        loaded(model, stored(tmp_path, state))
    assert all(p.is_meta for p in model.parameters())


def test_a_deeper_models_weights_are_refused_unless_that_is_meant(tmp_path):
    hugging_face(num_hidden_layers=3).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"no place for model\.layers\.2"):
        loaded(hugging_face(device="meta"), tmp_path)
    loaded(hugging_face(device="meta"), Weights(tmp_path, unused="model.layers.2"))


def test_damaged_and_missing_files_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="does not exist"):
        loaded(on_meta(Language), tmp_path / "nowhere")
    with pytest.raises(FileNotFoundError, match=r"no \.safetensors"):
        loaded(on_meta(Language), tmp_path)
    hugging_face().save_pretrained(tmp_path, max_shard_size="2KB")
    shard = max(tmp_path.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-3])
    with pytest.raises(ValueError, match=f"{shard.name} is damaged"):
        loaded(hugging_face(device="meta"), tmp_path)
    shard.unlink()
    with pytest.raises(FileNotFoundError, match=f"{shard.name} is missing"):
        loaded(hugging_face(device="meta"), tmp_path)


class Table(nn.Linear):
    """Keeps a tensor that no file holds."""

    def __init__(self, keep):
        super().__init__(8, 8)
        keep(self, torch.arange(8.0))

    def forward(self, x):
        return super().forward(x) * self.table if self.table.sum() > 3 else x


@pytest.mark.parametrize(
    "keep",
    [
        lambda layer, table: layer.register_buffer("table", table, persistent=False),
        lambda layer, table: layer.register_buffer("table", table.long(), persistent=False),
        lambda layer, table: setattr(layer, "table", table),
        lambda layer, table: setattr(layer, "table", [table]),
    ],
)
def test_a_tensor_that_nothing_sets_is_named(keep):
    with pytest.raises(ValueError, match=r"Nothing gives values to .*blocks\.3\.table"):
        loaded(on_meta(Net, block=lambda: Table(keep)), Net(block=lambda: Table(keep)).state_dict())


class Resettable(Table):
    def __init__(self):
        super().__init__(lambda layer, table: layer.register_buffer("table", table, False))

    def reset_parameters(self):
        super().reset_parameters()
        if hasattr(self, "table"):
            self.table = torch.arange(8.0)


def test_buffers_have_values_when_the_model_is_traced():
    twin, x = Net(block=Resettable), rows()
    model = on_meta(Net, block=Resettable)
    pipe = auto_pipeline(model, x, weights=twin.state_dict(), loss_fn=square, microbatches=2)
    assert not pipe.plan.notes or "opaque" not in str(pipe.plan.notes)
    assert_close(pipe(x), twin(x))


def test_a_model_that_cannot_be_traced_loads_too():
    def body(net, x):
        hidden = net.blocks[0](x)
        return net.plain(x if hidden.detach().numpy().sum() > 0 else -x)

    twin, x = Net(body), rows()
    pipe = auto_pipeline(on_meta(Net, body), x, weights=twin.state_dict(), loss_fn=square)
    assert_close(pipe(x), twin(x))


def test_training_from_scratch_uses_the_models_own_initialisers():
    found = loaded(hugging_face("gpt2", "meta", n_embd=64))
    for name, expected in tensors(hugging_face("gpt2", n_embd=64)).items():
        assert math.isclose(found[name].std().item(), expected.std().item(), rel_tol=0.15), name
        assert math.isclose(found[name].mean().item(), expected.mean().item(), abs_tol=0.01), name
    assert not torch.equal(*(found[f"transformer.h.{i}.mlp.c_fc.weight"] for i in (0, 1)))


class Elaborate(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(8, 8) for _ in range(3))
        self.norm, self.attention = nn.BatchNorm1d(8), nn.MultiheadAttention(8, 2)
        self.recurrent, self.gain = nn.LSTM(8, 8), nn.Parameter(torch.empty(8))

    def init_weights(self):
        nn.init.trunc_normal_(self.a.weight, std=1.0)
        nn.init.orthogonal_(self.b.weight)
        self.c.weight.data.copy_(self.a.weight.T)
        self.gain.data = torch.randn(8) + self.b.bias


def test_initial_values_do_not_depend_on_which_are_asked_for():
    loader = WeightLoader(model := on_meta(Elaborate), None, seed=3)
    names = [name for name, _ in model.named_parameters()]
    together = loader.values(names)
    assert_equal({name: loader.values([name])[name] for name in names}, together)
    assert torch.equal(together["c.weight"], together["a.weight"].T)
    assert torch.equal(model.norm.running_var, torch.ones(8))
    assert not torch.equal(
        WeightLoader(model, None, seed=4).values(names)["gain"], together["gain"]
    )


def zero_head(net):
    net.head.weight.data.zero_()


class Zeroed(Net):
    def __init__(self):
        super().__init__()
        self.finish()

    def finish(self):
        zero_head(self)


def test_initialisation_that_only_a_constructor_does_is_never_lost_silently():
    with pytest.raises(ValueError, match=r"constructor of Zeroed \(.*test_loading\.py:\d+"):
        loaded(on_meta(Zeroed))
    with pytest.warns(match="constructor of Zeroed"):
        assert loaded(on_meta(Zeroed), Weights({}, fresh="*"))["head.weight"].any()
    assert_equal(loaded(on_meta(Zeroed), (twin := Zeroed()).state_dict()), tensors(twin))

    class Repeatable(Net):
        init_weights = zero_head

        def __init__(self):
            super().__init__()
            self.init_weights()

    assert not loaded(on_meta(Repeatable))["head.weight"].any()
    nn.init.zeros_((model := on_meta(Net)).head.bias)
    with pytest.raises(ValueError, match=r"outside Linear .* so head\.bias may"):
        loaded(model)


@pytest.mark.filterwarnings("ignore:.*eva")
def test_lora_is_initialised_as_its_config_says():
    import peft

    def lora(style):
        config = peft.LoraConfig(r=2, init_lora_weights=style, target_modules=["q_proj"])
        return peft.get_peft_model(hugging_face(device="meta"), config)

    assert all(p.any() for name, p in loaded(lora(False)).items() if "lora_B" in name)
    with pytest.raises(ValueError, match="init_lora_weights='eva' cannot be repeated"):
        loaded(lora("eva"))


def test_a_parameter_that_is_initialised_only_in_part_is_named():
    class Partial(Elaborate):
        def init_weights(self):
            self.gain[:7] = 1

    with pytest.raises(ValueError, match="Nothing gives values to gain:"):
        loaded(on_meta(Partial))
