"""`transformers.Trainer`, given a pipeline and given the unsplit model."""

import copy

import pytest
import torch
import transformers

from fxpipe import auto_pipeline
from tests.compare import assert_close
from tests.generation.support import language_model

pytest.importorskip("accelerate")


def examples(count):
    """With a column that `forward` does not take, and with unequal numbers of scored tokens."""
    ids = torch.randint(3, 60, (count, 10))
    labels = ids.masked_fill(torch.arange(10) > 2 + torch.arange(count)[:, None] % 7, -100)
    return [
        dict(input_ids=i, labels=j, source=torch.zeros(1)) for i, j in zip(ids, labels, strict=True)
    ]


def train(model, folder, data, device, resume=None, steps=4):
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=steps,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        optim="adamw_torch",
        learning_rate=1e-2,
        adam_epsilon=1e-4,
        max_grad_norm=0.5,
        logging_steps=1,
        eval_strategy="steps",
        eval_steps=2,
        save_steps=2,
        use_cpu=device == "cpu",
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data[:6])
    trainer.train(resume_from_checkpoint=resume)
    trainer.save_model()
    logs = trainer.state.log_history
    return torch.tensor(
        [log[k] for log in logs for k in ("loss", "grad_norm", "eval_loss") if k in log]
    )


def test_it_trains_evaluates_saves_and_resumes(tmp_path, device):
    (model, cut), data = language_model("llama"), examples(16)
    twin, fresh = copy.deepcopy(model), copy.deepcopy(model)
    options = dict(devices=["cpu", device], microbatches=2, **cut)
    expected = train(twin, tmp_path / "twin", data, device)
    assert len(expected) == 10
    assert_close(train(auto_pipeline(model, **options), tmp_path / "pipe", data, device), expected)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "pipe")
    assert_close(dict(saved.state_dict()), dict(twin.state_dict()))

    resumed, checkpoint = auto_pipeline(fresh, **options), str(tmp_path / "pipe" / "checkpoint-2")
    assert_close(train(resumed, tmp_path / "resumed", data, device, checkpoint), expected)
    assert_close(dict(resumed.full_state_dict()), dict(twin.state_dict()))


@pytest.mark.slow
def test_it_saves_only_the_adapter_of_a_lora_model(tmp_path):
    peft = pytest.importorskip("peft")
    (base, _), data = language_model("llama"), examples(16)
    model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(task_type="CAUSAL_LM", r=2))
    twin = copy.deepcopy(model)
    expected = train(twin, tmp_path / "twin", data, "cpu", steps=2)
    pipe = auto_pipeline(model, devices=["cpu"] * 2, microbatches=2)
    assert_close(train(pipe, tmp_path / "pipe", data, "cpu", steps=2), expected)
    saved = peft.PeftModel.from_pretrained(base, tmp_path / "pipe")
    assert_close(dict(saved.state_dict()), dict(twin.state_dict()))
