"""Our stages as ONNX graphs, on ONNX Runtime, beside the unsplit model."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fxpipe.adapters import to_onnx
from tests.compare import assert_close
from tests.models import Layer, Net, rows

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
transformers = pytest.importorskip("transformers")


def run_files(paths, **arrays):
    """As the manual does it, with nothing but ONNX Runtime."""
    for path in paths:
        session = onnxruntime.InferenceSession(path)
        given = {port.name: arrays[port.name] for port in session.get_inputs()}
        names = [port.name for port in session.get_outputs()]
        arrays = dict(zip(names, session.run(names, given), strict=True))
    return arrays


def padded(count, length):
    mask = torch.arange(length) >= torch.arange(count)[:, None]
    return dict(input_ids=torch.randint(50, (count, length)), attention_mask=mask.long())


def test_a_language_model_runs_at_other_sizes_and_from_its_files(tmp_path):
    config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=2, n_head=2)
    model = transformers.GPT2LMHeadModel(config).eval()
    stages = to_onnx(model, example_kwargs=padded(3, 7), split_at="transformer.h.1.mlp.c_proj")
    batch = padded(4, 9) | dict(attention_mask=torch.ones(4, 9, dtype=torch.long))
    found, expected = stages(**batch), model(**batch)
    assert type(found) is type(expected)
    assert_close(found, expected)

    paths = stages.save(tmp_path)
    assert [path.name for path in sorted(tmp_path.iterdir())] == ["stage_0.onnx", "stage_1.onnx"]
    for path in paths:
        onnx.checker.check_model(path)
    for batch in (padded(1, 5), padded(5, 12)):
        arrays = run_files(paths, **{name: tensor.numpy() for name, tensor in batch.items()})
        kept = batch["attention_mask"].bool()
        assert_close(torch.from_numpy(arrays["logits"])[kept], model(**batch).logits[kept])
    with pytest.raises(FileExistsError, match=r"stage_0\.onnx"):
        stages.save(tmp_path)


@pytest.mark.slow
def test_skipping_values_and_sizes_are_relayed_and_branches_are_checked(tmp_path):
    def body(net, x):
        batch, length, _ = x.shape
        skip = net.blocks[0](x.flatten(0, 1) * (2 if x.min() > -50 else 3))
        hidden = net.blocks[3](net.blocks[2](net.blocks[1](skip))) + skip
        return F.softmax(net.head(hidden).view(batch, length, -1), 1)

    model = Net(body).float()
    stages = to_onnx(model, rows("cpu", 4, 5).float(), split_at=["blocks.1", "blocks.3"])
    paths, x = stages.save(tmp_path), rows("cpu", 3, 7).float()
    assert len(paths) == 3
    assert_close(torch.from_numpy(run_files(paths, arg0=x.numpy())["output"]), model(x))

    x[0, 0, 0] = -100
    with pytest.raises(Exception, match="exported for calls in which"):
        run_files(paths, arg0=x.numpy())
    assert_close(stages(x), model(x))


def test_new_weights_are_used():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 3)), rows().float()
    stages = to_onnx(model, x)
    assert_close(stages(x), model(x))
    nn.init.normal_(model[1].weight)
    assert_close(stages(x), model(x))


@pytest.mark.parametrize(
    ("block", "message"),
    [
        (lambda: nn.BatchNorm1d(8), r"blocks\.0 .* updates its own state"),
        (lambda: Layer(lambda _, x: x * np.tanh(x.sum().item())), r"as a graph, and blocks\.0"),
    ],
)
def test_what_a_graph_cannot_hold_is_named(block, message):
    with pytest.raises(ValueError, match=message):
        to_onnx(Net(block=block), rows())
