import random

import pytest
import torch

from fxpipe.lazy.regions import whole
from fxpipe.lazy.slicing.table import slicer_for
from tests.lazy.slicing.checks import (
    activation,
    aten,
    call_of,
    check,
    check_partition,
    check_slice,
    record,
    run_sliced,
    unknown,
)

cross_entropy = aten.cross_entropy_loss.default
NO_REDUCTION, MEAN, SUM = range(3)


def targets(shape, ignored, device):
    return torch.randint(5, shape).masked_fill(torch.rand(shape) < ignored, -100).to(device)


def by_rows(shape):
    rest = whole(shape[1:])
    return [(range(2), *rest), whole(0 for _ in shape), (range(2, shape[0]), *rest)]


@pytest.mark.parametrize("reduction", [NO_REDUCTION, MEAN, SUM])
@pytest.mark.parametrize("kind", ["indices", "image", "smoothed", "probabilities", "nll", "nll2d"])
def test_parts_and_terms_agree_with_the_whole_loss(kind, reduction, device):
    rng = random.Random(0)
    for ignored, has_weights in [(0, False), (0.6, False), (0.6, True), (1, rng.random() < 0.5)]:
        rest = (3, 2) if kind in ("image", "nll2d") else ()
        logits, target = (
            activation(6, 5, *rest, device=device),
            targets((6, *rest), ignored, device),
        )
        weight = torch.rand(5, dtype=torch.float64, device=device) if has_weights else None
        if kind == "probabilities":
            target = torch.rand(6, 5, dtype=torch.float64, device=device)
        op = {"nll": aten.nll_loss_forward.default, "nll2d": aten.nll_loss2d_forward.default}.get(
            kind, cross_entropy
        )
        smoothing = [0.1] if kind == "smoothed" else []
        outputs = record(op, logits, target, weight, reduction, -100, *smoothing)
        check(outputs, rounds=2)
        found = check_partition(call_of(outputs), 0, by_rows(logits.meta.shape))
        assert found == (reduction == NO_REDUCTION, reduction != NO_REDUCTION)


def test_ignored_targets_need_no_logits():
    call = record(cross_entropy, activation(5, 3), torch.tensor([-100, -100, 1, 2, -100])).call
    assert check_slice(call, ((),)).inputs[0] == (range(2, 4), range(3))
    term = slicer_for(call).partial(((range(2), range(3)), None))
    assert term.inputs == (None, None)
    assert term.run(term.inputs, "cpu") == [0]


def test_targets_may_be_bytes():
    check(record(cross_entropy, activation(4, 3), torch.tensor([2, 0, 1, 2]).byte(), None, MEAN, 2))


def test_a_mean_over_unknown_targets_has_no_terms():
    for reduction in (MEAN, SUM):
        target = unknown(torch.tensor([-100, 0, 1, 2, -100]))
        call = record(cross_entropy, activation(5, 3), target, None, reduction).call
        assert check_partition(call, 0, by_rows((5, 3))) == (False, reduction == SUM)


def test_a_term_in_half_precision_does_not_overflow():
    logits, target = torch.tensor([[0, 100.0]]).half().repeat(2000, 1), torch.zeros(2000).long()
    call = record(cross_entropy, unknown(logits), target).call
    term = slicer_for(call).partial(((range(1000), range(2)), None))
    assert run_sliced(call, term, [logits, target]) == [50]


@pytest.mark.parametrize("reduction", [NO_REDUCTION, MEAN, SUM])
@pytest.mark.parametrize("shape", [(4, 3), (6,)])
@pytest.mark.parametrize("kind", [list, torch.tensor])
def test_ctc_loss(reduction, shape, kind):
    op = aten.ctc_loss.IntList if kind is list else aten.ctc_loss.Tensor
    log_probs = record(aten._log_softmax.default, activation(7, 4, 5), -1, False)
    lengths = kind([7, 5, 6, 7]), kind([2, 0, 3, 1])
    loss = record(op, log_probs, torch.randint(1, 5, shape), *lengths, 0, reduction)
    check(loss, rounds=3)
    parts = [(range(7), rows, range(5)) for rows in (range(1), range(1, 2), range(2, 4))]
    assert check_partition(loss.call, 0, parts) == (
        reduction == NO_REDUCTION,
        reduction != NO_REDUCTION,
    )
