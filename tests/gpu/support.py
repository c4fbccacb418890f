"""A small GPT-2 that needs no download, and a way to run the scripts in this folder."""

import os
import subprocess
import sys
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel

ROOT = Path(__file__).parents[2]
PATIENCE = 240  # seconds after which a script is taken to hang


def gpt2(depth=2, width=16, vocab=64, length=16, dropout=0.0):
    rates = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), dropout)
    sizes = dict(n_layer=depth, n_embd=width, n_head=max(width // 64, 2), n_positions=length)
    tokens = dict(vocab_size=vocab, bos_token_id=0, eos_token_id=0)
    return GPT2LMHeadModel(GPT2Config(**sizes, **tokens, **rates, use_cache=False))


def text(device, rows=8, length=16, vocab=64, padded=True):
    ids = torch.randint(vocab, (rows, length))
    batch = {"input_ids": ids, "labels": ids}
    if padded:
        mask = torch.arange(length) < torch.linspace(length, length // 2, rows)[:, None]
        batch |= {"attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}
    return {name: tensor.to(device) for name, tensor in batch.items()}


def own_loss(output):
    return output.loss


def python(*arguments):
    """Returns what a fresh interpreter prints, and fails if it does."""
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    with subprocess.Popen(
        [sys.executable, *arguments], cwd=ROOT, env=environment, **pipes
    ) as child:
        try:
            output, errors = child.communicate(timeout=PATIENCE)
        except subprocess.TimeoutExpired:
            child.terminate()  # unlike a kill, this lets torchrun end its ranks
            output, errors = child.communicate()
    assert child.returncode == 0, output + errors
    return output
