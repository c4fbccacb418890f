"""A user's script. It prints its losses, and may have one rank die at the third step."""

import os
import sys

import torch

from fxpipe import auto_pipeline
from tests.models import Language, tokens

torch.manual_seed(0)
model = Language()
pipe = model if "unsplit" in sys.argv else auto_pipeline(model, devices=["cpu"] * 2)
optimizer = torch.optim.AdamW(pipe.parameters(), lr=0.01)
for step in range(4):
    if step == 2 and "die" in sys.argv and os.environ["RANK"] == "1":
        os.kill(os.getpid(), 9)
    loss = pipe(*tokens())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    sys.stdout.write(f"{os.getpid()} {step} {loss.item():.9f}\n")
