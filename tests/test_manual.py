"""Runs the README's code and commands, and the example, as they are written."""

import copy
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers as hf

from fxpipe.cli import main
from fxpipe.cli.arguments import parse

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"


def blocks(page, language):
    found = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)
    return [code for kind, code in found if (kind == "python") == (language == "python")]


def commands(page):
    """The arguments of each `fxpipe` command on a page."""
    text = "".join(blocks(page, "shell")).replace("\\\n", " ")
    lines = re.findall(r"^(?:\$ )?fxpipe ([^>|\n]*)", text, re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def tiny_gpt2():
    config = hf.GPT2Config(vocab_size=257, n_embd=32, n_layer=2, n_head=2, n_positions=64)
    config.update(dict(bos_token_id=256, eos_token_id=256))
    config.update(dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0))
    return hf.GPT2LMHeadModel(config)


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_readmes_code_takes_the_unsplit_models_step(capsys):
    model, ids = tiny_gpt2(), torch.randint(256, (4, 8))
    batch, unsplit = dict(input_ids=ids, labels=ids), copy.deepcopy(model)
    first, *later = blocks(README, "python")
    exec(first, names := dict(torch=torch, model=model, batch=batch))

    expected = unsplit(**batch).loss
    torch.testing.assert_close(names["loss"], expected)
    assert not torch.equal(model.lm_head.weight.cpu(), unsplit.lm_head.weight)
    assert "transformer.h.0" in capsys.readouterr().out
    for code in later:
        exec(code, names)


@pytest.mark.parametrize("arguments", commands(README), ids=" ".join)
def test_the_readmes_commands_run(arguments, capsys):
    assert main(arguments) == 0, capsys.readouterr().err
    assert "stage" in capsys.readouterr().out


@pytest.mark.parametrize("page", [README, *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name)
def test_a_pages_commands_parse_and_its_links_lead_somewhere(page):
    for arguments in commands(page):
        assert parse(arguments).command == arguments[0]
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", prose):
        assert (page.parent / target).exists()


def test_the_example_fine_tunes_and_exports(monkeypatch, capsys):
    letters = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "<|endoftext|>"]
    vocabulary = {letter: index for index, letter in enumerate(letters)}
    hf.GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained("model")
    tiny_gpt2().save_pretrained("model")
    monkeypatch.setattr(sys, "argv", ["finetune_gpt2.py", "--model", "model", "--steps", "4"])
    runpy.run_path(str(ROOT / "examples" / "finetune_gpt2.py"), run_name="__main__")

    before, after = re.search(r"([\d.]+) before, ([\d.]+) after", capsys.readouterr().out).groups()
    assert float(after) < float(before)
    assert Path("stages/stage_0.py").exists()
