"""The example that interrupts and resumes a fine-tune, on a tiny model."""

import runpy
import sys
from pathlib import Path

import tokenizers
import torch
import transformers

from tests.compare import assert_close
from tests.storage.support import hugging_face

EXAMPLE = Path(__file__).parents[3] / "examples" / "finetune_smollm2.py"


def test_the_interrupted_example_ends_where_an_unsplit_run_does(tmp_path, monkeypatch, capsys):
    words = ["?", "the", "a", "is", "of", "to", "in"]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="?")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    (twin := hugging_face()).save_pretrained(tmp_path)
    monkeypatch.setattr(sys, "argv", ["", f"--model={tmp_path}", f"--out={tmp_path}", "--steps=4"])
    batches = runpy.run_path(str(EXAMPLE))["batches"]
    assert "Resuming after step 2." in capsys.readouterr().out

    optimizer = torch.optim.AdamW(twin.parameters(), lr=5e-5)
    for batch in batches[1:5]:
        twin(**batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(twin.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    tuned = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
    assert_close(dict(tuned.state_dict()), dict(twin.state_dict()), floor=0.1)
