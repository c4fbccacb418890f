"""The error of a pretrained language model's gradients against float64, split and unsplit."""

import argparse
import copy
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers as hf

from fxpipe import auto_pipeline

ROWS, LENGTH = 4, 24


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="distilbert/distilgpt2")
    name = parser.parse_args().model
    text = " ".join((Path(__file__).parents[1] / "LICENSE").read_text().split()[: ROWS * LENGTH])
    ids = hf.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    ids = ids[0, : ROWS * LENGTH].view(ROWS, LENGTH)

    print("| Type | Unsplit | fxpipe | Worst ratio for one parameter |\n|---|---|---|---|")
    for dtype in (torch.float32, torch.bfloat16):
        model = hf.AutoModelForCausalLM.from_pretrained(name).to(dtype).eval()
        exact, twin = copy.deepcopy(model).double(), copy.deepcopy(model)
        # The model's own loss would round the logits to float32.
        logits = exact(ids).logits[:, :-1]
        F.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten()).backward()
        twin(input_ids=ids, labels=ids).loss.backward()
        auto_pipeline(model, microbatches=2).train_step(input_ids=ids, labels=ids)

        size = torch.stack([weight.grad.norm() for weight in exact.parameters()]).norm()
        unsplit, ours = errors(twin, exact) / size, errors(model, exact) / size
        print(f"| {dtype} | {unsplit.norm():.1e} | {ours.norm():.1e} | {max(ours / unsplit):.1f} |")


def errors(model, exact):
    """Of each parameter's gradient."""
    pairs = zip(model.parameters(), exact.parameters(), strict=True)
    return torch.stack([(found.grad.cpu() - right.grad).norm() for found, right in pairs])


if __name__ == "__main__":
    main()
