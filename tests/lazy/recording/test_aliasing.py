"""Views and writes in place, on lazy and real tensors, do what they do in eager mode."""

import random

import pytest
import torch

from tests.lazy.recording.support import build, compare, recorder_for


def random_view(rng, t):
    axis, other = rng.randrange(t.dim()), rng.randrange(t.dim())
    start = rng.randrange(t.shape[axis])
    views = [
        lambda: t.narrow(axis, start, rng.randint(1, t.shape[axis] - start)),
        lambda: t[(*[slice(None)] * axis, slice(start, None, 2))],
        lambda: t.select(axis, start) if t.dim() > 1 else t[None],
        lambda: t.transpose(axis, other),
        lambda: t.unsqueeze(axis),
        lambda: t.reshape(-1),
        lambda: t.reshape(2, -1) if t.numel() % 2 == 0 else t.contiguous(),
        lambda: t.diagonal(0, axis, other) if axis != other else t.view_as(t),
        lambda: t.unfold(axis, 2, 2) if t.shape[axis] > 1 else t.clone(),
        lambda: t.detach(),
        lambda: t.data,
    ]
    return rng.choice(views)()


def random_write(rng, t, source):
    new = (source.flatten() + 1).repeat(t.numel())[: t.numel()].view(t.shape)
    mask = (torch.arange(t.numel()) % 3 == 0).view(t.shape)
    writes = [
        lambda: t.copy_(new),
        lambda: t.add_(new, alpha=0.5),
        lambda: t.mul_(-0.5),
        lambda: t.masked_fill_(mask, 2),
        lambda: t.__setitem__(mask, new[mask]),
        lambda: t.__setitem__(mask, 3.0),
        lambda: t.__setitem__(0, new[-1]),
        lambda: t.index_add_(0, torch.tensor([0]), new[:1]),
        lambda: torch.neg(new.detach(), out=t.detach()),
    ]
    with torch.set_grad_enabled(rng.random() < 0.75):
        rng.choice(writes)()


def random_program(seed):
    def body(net, x):
        rng = random.Random(seed)
        pool = [net.first(x.clone()), net.second(x.clone()).t(), x, x.new_zeros(2, 3, 4), net.total]
        results = []
        for _ in range(14):
            tensor, choice = rng.choice(pool), rng.random()
            if choice < 0.45:
                pool.append(random_view(rng, tensor))
            elif choice < 0.8:
                random_write(rng, tensor, rng.choice(pool))
            elif choice < 0.95:
                results.append(tensor + net.first.bias.sum())
            else:
                results.append(torch.tensor(tensor.tolist()))
        return results + [tensor + 0 for tensor in pool]

    return body


@pytest.mark.parametrize("batch", range(4))
def test_random_programs_of_views_and_writes(batch):
    for seed in range(30 * batch, 30 * batch + 30):
        model, x = build(random_program(seed))
        try:
            model(x)
        except RuntimeError:  # autograd takes some views of a tensor that has no history for leaves
            continue
        compare(random_program(seed), reads=None)


def reshapes_in_place(net, x):
    h = net.first(x)
    row = h[1]
    h.unsqueeze_(0).transpose_(1, 2)[0, 2] = 5
    return h, row * 1


def writes_through_another_type(net, x):
    h = net.first(x)
    torch.view_as_complex(h.view(4, 3, 2))[1:].mul_(1j)
    return h


def reads_by_strides(net, x):
    return net.first(x).as_strided((3, 4), (5, 2), 1) * 1


def refreshes_an_expanded_view(net, x):
    h = net.first(x)
    wide = h[:, :1].expand(4, 5)
    h.mul_(2)
    return wide * 1


def writes_to_chunks(net, x):
    h = net.first(x).detach()
    left, right = h.chunk(2, 1)
    left += right
    return net.second(h)


def writes_to_an_empty_out(net, x):
    values, indices = x.new_empty(0), x.new_empty(0, dtype=torch.long)
    torch.max(net.first(x).detach(), 1, out=(values, indices))
    return values, indices


def updates_running_statistics(net, x):
    h = net.norm(net.first(x))
    return h, net.norm.running_mean + 1, net.norm.num_batches_tracked * 1


def clamps_a_weight(net, x):
    net.first.weight.data.clamp_(-0.1, 0.1)
    net.first.bias.data *= 2
    with torch.no_grad():
        net.second.weight[0] = 1
    return net.second(net.first(x))


def swaps_a_weights_data(net, x):
    saved = net.first.bias.data
    net.first.bias.data = saved.sign()
    h = net.first(x)
    net.first.bias.data = saved
    return h


def writes_a_buffer_through_its_data(net, x):
    net.total.data.add_(net.first(x).detach().sum(0))
    return net.second(x) + net.total


def overwrites_a_constant_after_its_use(net, x):
    shift = torch.ones_like(x)
    first = net.first(x) + shift
    shift.mul_(3)
    return first, net.second(x) + shift


def overwrites_a_constant_through_numpy(net, x):
    shift = torch.ones(6, dtype=x.dtype)
    results = [net.first(x).cpu() + shift]
    array = shift.numpy()
    for _ in range(2):
        array += 1
        results.append(net.first(x).cpu() + shift)
    return results


def writes_to_several_tensors_at_once(net, x):
    tensors = [net.first(x), net.second(x)]
    torch._foreach_mul_(tensors, 2.0)
    return tensors


@pytest.mark.parametrize(
    "body",
    [
        updates_running_statistics,
        reshapes_in_place,
        writes_through_another_type,
        reads_by_strides,
        refreshes_an_expanded_view,
        writes_to_chunks,
        writes_to_an_empty_out,
        clamps_a_weight,
        swaps_a_weights_data,
        writes_a_buffer_through_its_data,
        overwrites_a_constant_after_its_use,
        overwrites_a_constant_through_numpy,
        writes_to_several_tensors_at_once,
    ],
)
def test_a_write_needs_no_evaluation(body, device):
    calls = compare(body, device)
    assert not any(call.signature.target._schema.is_mutable for call in calls)


def test_a_write_to_part_of_each_row_keeps_the_row_axis():
    def body(net, x):
        padded = x.new_zeros(4, 3, 6)
        padded[:, 1] = net.first(x)
        return padded

    assert all(call.signature.outputs[0].shape[0] == 4 for call in compare(body))


def test_a_write_to_a_leaf_is_refused_as_in_eager_mode():
    model, x = build(lambda net, x: net.first.weight[0].zero_())
    with pytest.raises(RuntimeError, match="leaf Variable"), recorder_for(model).recording():
        model(x)
