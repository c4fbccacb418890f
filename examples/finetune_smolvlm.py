"""Teaches SmolVLM, with LoRA, to describe shapes. A row has two pictures, one, or none.

Start it with python or torchrun.
"""

import argparse
import os
import random

import torch
from peft import LoraConfig, get_peft_model
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

from fxpipe import auto_pipeline

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct", help="name or folder")
parser.add_argument("--steps", type=int, default=8)
parser.add_argument("--out", default="smolvlm-shapes", help="folder for the adapter")
options = parser.parse_args()
first_rank = os.environ.get("RANK", "0") == "0"
random.seed(0)  # every rank must make the same batches

small = dict(do_image_splitting=False, max_image_size={"longest_edge": 128}, image_seq_len=4)
processor = AutoProcessor.from_pretrained(options.model, **small)  # so that a CPU will do
QUESTION = "<|im_start|>User:{}What do you see?<end_of_utterance>\nAssistant:"


def sample(count):
    """Some pictures, a question about them, and its answer."""
    pictures, names = [], []
    for _ in range(count):
        colour, shape = random.choice(["red", "green", "blue"]), random.choice(["circle", "square"])
        pictures.append(Image.new("RGB", (64, 64), "white"))
        pen = ImageDraw.Draw(pictures[-1])
        (pen.ellipse if shape == "circle" else pen.rectangle)((12, 12, 52, 52), colour)
        names.append(f"a {colour} {shape}")
    answer = f" I spy {' and '.join(names) or 'nothing'}.<end_of_utterance>"
    return pictures, QUESTION.format("<image>" * count), answer


def make_batch():
    pictures, questions, answers = zip(*map(sample, random.sample([0, 1, 1, 2], 4)), strict=True)
    text = [question + answer for question, answer in zip(questions, answers, strict=True)]
    batch = processor(text=text, images=list(pictures), padding=True, return_tensors="pt")
    # Only the answers are scored.
    to_end = batch.attention_mask.flip(1).cumsum(1).flip(1) * batch.attention_mask
    lengths = torch.tensor([[len(processor.tokenizer.tokenize(answer))] for answer in answers])
    return dict(batch, labels=batch.input_ids.masked_fill((to_end == 0) | (to_end > lengths), -100))


model = AutoModelForImageTextToText.from_pretrained(options.model, dtype=torch.float32)
lora = LoraConfig(r=8, lora_alpha=16, target_modules=r".*(text_model.*[qv]_proj|connector.*\.proj)")
pipe = auto_pipeline(get_peft_model(model.train(), lora), microbatches=4)
optimizer = torch.optim.AdamW(pipe.parameters(), lr=1e-3)

for step in range(1, options.steps + 1):
    loss = pipe.train_step(**make_batch())
    optimizer.step()
    optimizer.zero_grad()
    if first_rank:
        print(f"{pipe.plan}\n" if step == 1 else "", f"step {step}: loss {loss:.3f}", sep="")

pictures, question, answer = sample(1)
prompt = processor(text=question, images=pictures, return_tensors="pt")
reply = pipe.eval().generate(**prompt, max_new_tokens=10)[0, prompt.input_ids.shape[1] :]
pipe.save_pretrained(options.out)
if first_rank:
    print(f"Expected{answer}\nIt says{processor.decode(reply)}")
