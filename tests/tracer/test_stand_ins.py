import pytest
import torch
import transformers as hf

from fxpipe import make_plan
from fxpipe.tracer import stand_ins


def plan_for_experts(activation=None):
    sizes = dict(hidden_size=64, intermediate_size=64, num_attention_heads=8, vocab_size=64)
    config = hf.MixtralConfig(num_hidden_layers=1, **sizes)
    with torch.device("meta"):
        model = hf.MixtralForCausalLM(config).bfloat16()
    if activation:
        model.model.layers[0].mlp.experts.act_fn = activation
    ids = torch.zeros(4, 8, dtype=torch.long)
    return make_plan(model, None, dict(input_ids=ids, labels=ids), devices="2xH100")


class Centred(torch.nn.Module):
    def forward(self, x):
        return x - x.mean(0)


@pytest.mark.parametrize("mixes", [False, True])
def test_a_probe_through_stand_ins_still_sees_whether_rows_mix(monkeypatch, mixes):
    monkeypatch.setattr(stand_ins, "HUGE", 1000)
    notes = plan_for_experts(Centred() if mixes else None).notes
    assert any("do not overlap" in note for note in notes) == mixes


def test_a_stack_takes_the_room_of_one_matrix():
    stack = stand_ins.StandIns().get([256, 1024, 1024], torch.bfloat16)
    assert stack.untyped_storage().nbytes() < 2 * stack[0].nbytes
    assert not torch.equal(stack[0], stack[255])
