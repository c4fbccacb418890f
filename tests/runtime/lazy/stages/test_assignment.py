"""Which stage each call of a lazy graph goes to."""

from types import SimpleNamespace

from torch import nn

from fxpipe.lazy.graph import calls_for
from fxpipe.lazy.recording.local import LocalEvaluator
from fxpipe.lazy.recording.recorder import LazyRecorder
from fxpipe.runtime.lazy.stages.assignment import StageAssigner
from tests.models import WIDTH, Net, rows


def stages_of(model, x, *placement):
    """The stage of each call, by its operator. `placement` has each stage's modules."""
    names = [name for name, _ in model.named_parameters()]
    stages = [[name for name in names if name.startswith(prefixes)] for prefixes in placement]
    plan = SimpleNamespace(
        stages=[SimpleNamespace(parameters=own) for own in stages], ranks=range(len(stages))
    )
    recorder = LazyRecorder(model, "cpu", LocalEvaluator())
    with recorder.recording():
        output = model(x)
    calls = calls_for([recorder.value_of(output)])
    assigned, found = StageAssigner(plan).assign(calls), {}
    for call in calls:
        found.setdefault(call.signature.aten.name, []).append(assigned[call])
    return found


HALVES = ("blocks.0", "blocks.1"), ("blocks.2", "blocks.3", "head")


def test_calls_without_weights_stay_with_the_earlier_stage():
    found = stages_of(Net(), rows(), *HALVES)
    assert found == {"linear": [0, 0, 1, 1, 1], "tanh": [0, 0, 1, 1]}


def test_a_norm_is_not_cut_from_its_weight():
    class Norm(nn.Linear):
        def forward(self, x):
            return x * x.square().mean(-1, keepdim=True).rsqrt() * self.bias

    found = stages_of(Net(block=lambda: Norm(WIDTH, WIDTH)), rows(), *HALVES)
    assert found["rsqrt"] == [0, 1, 1]  # The first block's needs no weight, and is not recorded.


def test_work_on_a_weight_alone_goes_where_less_is_sent():
    def tied(net, x):
        weight = net.blocks[0][0].weight
        return net.plain(x) @ weight.neg()[:3] + weight.sum()

    found = stages_of(Net(tied), rows(), *HALVES)
    assert (found["neg"], found["sum"]) == ([0], [0])

    def transposed(net, x):
        return net.blocks[3](x) @ net.blocks[0][0].weight.neg()

    assert stages_of(Net(transposed), rows(), *HALVES)["neg"] == [1]


def test_work_on_an_input_goes_with_its_first_reader():
    model = Net(lambda net, x: net.head(net.blocks[1](x) + net.blocks[2](x.sin())))
    assert stages_of(model, rows().requires_grad_(), *HALVES)["sin"] == [1]


def test_a_layer_that_is_placed_too_late_does_not_drag_the_rest_there():
    found = stages_of(Net(), rows(), ("blocks.1", "blocks.2"), ("blocks.0", "blocks.3", "head"))
    assert found["linear"] == [0, 0, 0, 1, 1]
