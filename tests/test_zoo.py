import pytest
import torch

from tests.compare import assert_close, check_call, check_step, import_package, on, split
from tests.zoo import CASES

SLOW = {
    *("diffusers_unet2d_condition", "hf_detr", "hf_mixtral", "hf_switch", "hf_wav2vec2"),
    *("timm_convnext", "timm_efficientnet", "tv_mobilenet_v3", "tv_shufflenet"),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow) if name in SLOW else name for name in CASES]
)
@pytest.mark.sweep
def test_matches_the_unsplit_model_and_exports(name, device, tmp_path):
    case = CASES[name]()
    count = None if case.batch_coupled else 4
    pipe, twin = split(case.model, device, loss_fn=case.loss, microbatches=count)
    for batch, variant in ((8, 0), (5, 1)):
        args, kwargs = on(device, case.inputs(batch, variant))
        check_step(pipe, twin, *args, loss_fn=case.loss, **kwargs)
        assert pipe.plan.microbatches == 4 or case.batch_coupled
        assert {stage.rank for stage in pipe.plan.stages if stage.parameters} == {0, 1, 2}

    package = import_package(pipe.export(tmp_path / "stages"))
    try:
        exported = package.load(device=device)
    except ValueError:  # its opaque modules are local classes
        exported = package.load(case.model, device=device)
    args, kwargs = on(device, case.inputs(5, 1, seed=1))
    assert_close(case.loss(exported(*args, **kwargs)), case.loss(twin(*args, **kwargs)))


@pytest.mark.parametrize("ranks", [2, 3, 4])
@pytest.mark.parametrize("name", ["plain_mlp", "unet_long_skips", "hf_gpt2", "hf_llama"])
@pytest.mark.sweep
def test_outputs_and_gradients_with_uneven_microbatches(name, ranks, device):
    case = CASES[name]()
    pipe, twin = split(
        case.model, device, ranks, loss_fn=case.loss, microbatches=3, schedule="1f1b"
    )
    args, kwargs = on(device, case.inputs(7))
    check_step(pipe, twin, *args, loss_fn=case.loss, **kwargs)
    assert (len(pipe.plan.stages), pipe.plan.microbatches) == (ranks, 3)
    check_call(pipe, twin, *args, loss_fn=case.loss, **kwargs)


@pytest.mark.slow
def test_experts_keep_their_microbatches_in_half_precision(device):
    """In bfloat16 the routing traces as a sort over all rows, and only a probe sees it undone."""
    case = CASES["hf_mixtral"]()
    case.model.config.output_router_logits = False
    pipe, twin = split(case.model.to(torch.bfloat16), device, microbatches=2)
    _, batch = on(device, case.inputs(4))
    assert_close(pipe.train_step(**batch), twin(**batch).loss, tolerance=1e-2)
    assert not any("stands for the whole batch" in note for note in pipe.plan.notes)
