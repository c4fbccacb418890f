"""Fine-tunes distilgpt2 on Python's language reference, then exports its stages."""

import argparse
import random
from pydoc_data.topics import topics

import torch
from tqdm import trange
from transformers import AutoModelForCausalLM, AutoTokenizer

from fxpipe import auto_pipeline

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--out", default="stages", help="the folder to export to")
options = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(options.model)
tokenizer.pad_token = tokenizer.eos_token
paragraphs = (" ".join(text.split()) for page in topics.values() for text in page.split("\n\n"))
texts = sorted({text for text in paragraphs if len(text) > 100 and text[0].isupper()})
random.Random(0).shuffle(texts)
torch.manual_seed(0)


def batch(index):
    rows = [texts[(8 * index + row) % len(texts)] for row in range(8)]
    tokens = tokenizer(rows, padding=True, truncation=True, max_length=64, return_tensors="pt")
    return {**tokens, "labels": tokens.input_ids.masked_fill(tokens.attention_mask == 0, -100)}


@torch.no_grad()
def held_out_loss():
    return pipe.eval()(**batch(-1)).loss.item()


pipe = auto_pipeline(AutoModelForCausalLM.from_pretrained(options.model))
optimizer = torch.optim.AdamW(pipe.parameters(), lr=1e-4)

pipe.train().train_step(**batch(0))  # the first batch makes the plan
optimizer.zero_grad()
print(pipe.plan, end="\n\n")

before = held_out_loss()
pipe.train()
for step in (progress := trange(options.steps, desc="fine-tuning")):
    loss = pipe.train_step(**batch(step))
    pipe.clip_grad_norm_(1.0)
    optimizer.step()
    optimizer.zero_grad()
    progress.set_postfix(loss=f"{loss:.3f}")

print(f"Loss on held-out text: {before:.3f} before, {held_out_loss():.3f} after.")
print(f"Exported to {pipe.export(options.out)}/")
