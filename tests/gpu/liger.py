"""Compares models that use Liger's kernels with their unsplit selves: `python -m ... DEVICE`."""

import itertools
import os
import sys
import threading

import numpy as np
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from fxpipe.opaque.probe import Prober
from tests.compare import check_step, on, split
from tests.lazy.foreign.support import (
    WORDS,
    Calls,
    Stack,
    assert_overlaps,
    check,
    foreign_names,
    tokens,
    twins,
)


def check_llama(device):
    """RMS norm, SwiGLU, RoPE and the fused loss, on rows and on one packed row."""
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    apply_liger_kernel_to_llama()
    sizes = dict(hidden_size=16, intermediate_size=16, num_attention_heads=2, num_key_value_heads=1)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=WORDS, num_hidden_layers=2, **sizes))
    pipe, twin = split(model, device, ranks=2, microbatches=3, schedule="1f1b")
    ids, labels = tokens(3, 4)
    positions = torch.tensor([[0, 1, 2, 0, 1, 0, 1, 2, 3, 0, 1, 2]])
    packed = dict(input_ids=ids.view(1, -1), labels=labels.view(1, -1), position_ids=positions)
    for batch in dict(input_ids=ids, labels=labels), packed | dict(num_items_in_batch=5):
        check_step(pipe, twin, **on(device, batch), use_cache=False, loss_fn=lambda out: out.loss)
        assert pipe.plan.microbatches == 3, pipe.plan.notes


def check_losses(device):
    from liger_kernel.transformers import functional as liger

    class Model(Stack):
        def loss(self, x, labels):
            options = dict(reduction=reduction, return_z_loss=not has_classes)
            options |= dict(return_token_accuracy=not has_classes)
            classes = torch.linspace(1, 2, WORDS, device=device) if has_classes else None
            if is_fused:
                head = self.head.weight, labels, self.head.bias, classes
                result = liger.liger_fused_linear_cross_entropy(x, *head, **options)
            else:
                result = liger.liger_cross_entropy(self.head(x), labels, classes, **options)
            if has_classes:
                return result.sum()
            return result.loss.sum() + result.token_accuracy.sum().detach()

    cases = [*itertools.product([True, False], ["mean", "sum", "none"], [False])]
    for is_fused, reduction, has_classes in [*cases, (True, "mean", True), (False, "mean", True)]:
        models = twins(Model(lambda: Calls(torch.mul)), device, torch.float32)
        division = assert_overlaps(check(*models, *tokens(4, 3)))
        assert len(foreign_names(division.body)) == 1, (is_fused, reduction, has_classes)


def check_layers(device):
    from liger_kernel.transformers import functional as liger

    def block(weight, x):
        x = liger.liger_layer_norm(x, weight, weight.sin(), 1e-5)
        x, residual = liger.liger_fused_add_rms_norm(x, x.cos(), weight, 1e-5, in_place=False)
        return liger.liger_geglu(x * 1, residual * 1)

    assert_overlaps(
        check(*twins(Stack(lambda: Calls(block)), device, torch.float32), *tokens(4, 3))
    )


def prepare_the_interpreter():
    """It keeps its state in globals, leaves floats as they are, and lacks CUDA's library."""
    import triton.language as tl
    from triton.language.extra import libdevice
    from triton.runtime import interpreter

    lock, launch = threading.Lock(), interpreter.GridExecutor.__call__
    convert = interpreter._implicit_cvt

    def launch_alone(*args, **kwargs):
        with lock:
            return launch(*args, **kwargs)

    def convert_floats_too(argument):
        if type(argument) is not float:
            return convert(argument)
        handle = interpreter.TensorHandle(np.array([argument], np.float32), tl.float32)
        return tl.tensor(handle, tl.float32)

    interpreter.GridExecutor.__call__, interpreter._implicit_cvt = launch_alone, convert_floats_too
    libdevice.rsqrt, libdevice.tanh = lambda x: tl.rsqrt(x), lambda x: 2 / (1 + tl.exp(-2 * x)) - 1


if __name__ == "__main__":
    if os.environ.get("TRITON_INTERPRET"):
        prepare_the_interpreter()
    Prober.run = lambda *args, **kwargs: sys.exit("A declared kernel was probed.")
    for each in check_losses, check_layers, check_llama:
        torch.manual_seed(0)
        each(sys.argv[1])
    print("all agree")
