"""A model becomes a `torch.fx` graph with shapes, batch axes and module paths.

cache, trace, attempt          keep traces, and try again until one holds
recorder, builder, ops         turn the running model's torch calls into nodes
tape, replay, lookup           run its Python again at each call, to see that a trace still holds
state, cells, monitor, undo    find its Python's effects, and undo those of a trial
opaque, survey, probe          learn about a module that has to run as it is
rows, rules, independence      find the batch axis, and where rows meet
dependence, taint*, counts     follow rows through a call as it runs on real tensors
tokens, demand, masks          find the tokens that no result needs
program                        sorts the nodes into prologue, body and tail
"""

from fxpipe.tracer.cache import Traces
from fxpipe.tracer.inputs import Inputs
from fxpipe.tracer.layouts import Feed
from fxpipe.tracer.program import Program
from fxpipe.tracer.trace import Trace, Untraced

__all__ = ["Feed", "Inputs", "Program", "Trace", "Traces", "Untraced"]
