"""The vocabulary of a traced graph: what is known about each `torch.fx` node.

Nodes are inputs (`placeholder`), weights and constants (`get_attr`), and calls. A call that
returns several tensors is followed by one `pick` for each. A write in place reads:

    target = writable(tensor)        # a private copy, where another part still needs the old value
    write = target[:, 0].mul_(2)
    tensor = written(target, write)  # the only name that later nodes use

so the graph's edges alone say what must run before what, and a cut can fall between any two writes.
"""

from __future__ import annotations

import enum
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.fx import Graph, Node

from fxpipe._torch import compat
from fxpipe._torch.remote_parameters import is_remote
from fxpipe.ir.pytree import KeyPath, TreeSpec, follow
from fxpipe.ir.sizes import Dim, SizePoint, SymbolicSize, evaluate, numel

T = TypeVar("T")
ROOT, LOSS = "", "<loss_fn>"  # module paths


class Untraceable(BaseException):
    """The running module cannot be recorded. Not an `Exception`, which user code may swallow."""

    def __init__(self, reason: str, error: Exception | None = None, place: str = "") -> None:
        self.reason, self.error = reason, error
        self.place = place  # if empty, set by the innermost module that sees it

    def __str__(self) -> str:
        return f"{self.place} {self.reason}"


class LateBound(enum.Enum):
    """An argument of a node whose value is known only when the node runs."""

    DEVICE = "device"  # of whichever stage runs it


@dataclass(frozen=True)
class TensorMeta:
    """A tensor without its values."""

    shape: tuple[Dim, ...]
    stride: tuple[Dim, ...]
    dtype: torch.dtype
    requires_grad: bool

    @classmethod
    def dense(
        cls, shape: Sequence[Dim], order: Sequence[int], dtype: torch.dtype, requires_grad: bool
    ) -> TensorMeta:
        """Without gaps, with its axes in this `order` from outermost to innermost."""
        stride, step = [1] * len(shape), 1
        for axis in reversed(order):
            stride[axis], step = step, step * shape[axis]
        return cls(tuple(shape), tuple(stride), dtype, requires_grad)

    def nbytes(self, point: SizePoint) -> int:
        return numel(self.shape, point) * self.dtype.itemsize


@dataclass(frozen=True)
class InnerTensor:
    """A tensor inside one call."""

    id: int
    shape: tuple[Dim, ...]
    dtype: torch.dtype


class AtenCall(NamedTuple):
    """One ATen operation inside a call."""

    op: compat.OpOverload
    arguments: dict[str, Any]  # by their names in the schema, defaults included
    inputs: tuple[InnerTensor, ...]
    outputs: tuple[InnerTensor, ...]

    @property
    def name(self) -> str:
        return op_name(self.op)

    @property
    def named_axes(self) -> list[int]:
        """The axes that it is told to work along, as they were given."""
        keys = ("dim", "dims", "dimension", "dim1", "dim2")
        return leaves_of([self.arguments.get(key) for key in keys], int)

    @property
    def axis_order(self) -> list[int]:
        """For `permute`, `transpose` and `t`: the input's axis at each place of the result."""
        given, order = self.arguments, list(range(len(self.inputs[0].shape)))
        if self.name == "permute":
            return [order[axis] for axis in given["dims"]]
        first, second = given.get("dim0", 0), given.get("dim1", -1)
        order[first], order[second] = order[second], order[first]
        return order


def op_name(op: compat.OpOverload) -> str:
    """`add` for `aten.add_.Tensor`. Others keep their namespace, so that no rule mistakes them."""
    name = op.overloadpacket.__name__.strip("_")
    return name if op.namespace == "aten" else f"{op.namespace}::{name}"


@dataclass
class Work:
    """What the forward pass of a call did, as counted while it ran. The bytes leave out weights."""

    flops: float = 0
    layer_flops: float = 0  # of those, in products with a weight
    deferred_flops: float = 0  # of those, with a weight whose gradient can be deferred
    product_bytes: float = 0  # that the products read and wrote
    other_bytes: float = 0  # that all other kernels did
    deferred_bytes: float = 0  # kept until the deferred gradients are computed
    launches: int = 0
    layers: int = 0  # products with a weight
    repeats: float = 1  # times as many of both, for data that reaches all of a loop's experts
    # FLOPs and bytes are taken to grow with the tensor of this shape, which had so many elements.
    shape: tuple[Dim, ...] = ()
    elements: int = 1

    def scale(self, point: SizePoint) -> float:
        return numel(self.shape, point) / self.elements


@dataclass(eq=False)
class CallSummary:
    """What a call does to tensors of given shapes. Calls that look alike share one."""

    result: TreeSpec
    outputs: tuple[TensorMeta, ...]
    aliases: dict[int, int] = field(default_factory=dict)  # output -> the operand it is a view of
    returns: dict[int, int] = field(default_factory=dict)  # output -> the operand that it is
    shares: tuple[tuple[int, int], ...] = ()  # (output, operand) that may be views of one another
    writes: tuple[int, ...] = ()  # operands changed in place
    steps: tuple[AtenCall, ...] | None = None  # None: the call is known only from running it
    operand_ids: tuple[int, ...] = ()  # by which the steps know the operands
    output_ids: tuple[int, ...] = ()
    saved: tuple[InnerTensor, ...] = ()  # for the backward pass; one for each storage
    work: Work | None = None  # in place of `steps`
    random: bool = False
    effects: bool = False  # does something besides computing its result
    only_tensor_effects: bool = False  # it has `effects`, but none on Python state or outside
    needs_accelerator: bool = False  # its probes ran there, since it failed on the CPU


class TracedWeights(dict[str, Tensor]):
    """The parameters, buffers and loose tensors that a graph reads, and slices of them, by name."""

    def __init__(self) -> None:
        self.parts: dict[str, tuple[str, slice]] = {}  # (the whole weight's name, rows)

    def __missing__(self, name: str) -> Tensor:
        whole, rows = self.parts[name]
        tensor = self[whole]
        return (torch.empty_like(tensor, device="meta") if is_remote(tensor) else tensor)[rows]

    def whole(self, name: str) -> str:
        """The weight that a slice was taken from. Any other name is its own."""
        return self.parts[name][0] if name in self.parts else name


class ExecutionContext(NamedTuple):
    """The modes that a call runs under."""

    grad: bool
    autocast: torch.dtype | None
    checkpoint: int | None  # numbers the enclosing `torch.utils.checkpoint` call


def current_context(device: torch.device, checkpoint: int | None = None) -> ExecutionContext:
    casts = torch.is_autocast_enabled(device.type)
    dtype = torch.get_autocast_dtype(device.type) if casts else None
    return ExecutionContext(torch.is_grad_enabled(), dtype, checkpoint)


@contextmanager
def entering(context: ExecutionContext, device: torch.device) -> Iterator[None]:
    """Sets the gradient and autocast modes."""
    grad, dtype, _ = context
    with torch.set_grad_enabled(grad), torch.autocast(device.type, dtype, enabled=bool(dtype)):
        yield


class SourceLine(NamedTuple):
    """A line of the model's code."""

    file: str
    number: int
    function: str

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"


@dataclass(eq=False)
class NodeInfo:
    """What is known about one node; `info(node)` gives it."""

    module: str  # the path of the module that made the call
    context: ExecutionContext
    value: TensorMeta | None = None  # None for a call that is followed by picks
    op: CallSummary | None = None  # None for inputs, weights, `pick`, `writable` and `written`
    operands: tuple[Node, ...] = ()  # in the order that `op` numbers them
    line: SourceLine | None = None
    parameter_free: bool = False  # needs no parameter, so it can be computed before the step
    base: Node | None = None  # the tensor whose memory this is a view of
    group: Node | None = None  # first of the nodes of one call or write, which stay together
    stores: str | None = None  # the weight that this node changes for good
    read_late: bool = False  # by a fused call, perhaps after the model has overwritten it
    serial: int = 0  # numbers the random operations, each of which has a seed of its own
    defers_weight_grad: bool = False  # the schedule decides when that gradient is computed


def info(node: Node) -> NodeInfo:
    return node.meta["info"]


def value(node: Node) -> TensorMeta:
    """The shape, strides and dtype of a node that is one tensor."""
    meta = info(node).value
    assert meta is not None, f"{node} is not a tensor"
    return meta


def op_of(node: Node) -> CallSummary:
    """What a call does, for a node that is known to be one."""
    op = info(node).op
    assert op is not None, f"{node} is not a call"
    return op


def base_of(node: Node) -> Node:
    """The tensor that owns a node's memory: the base of a view, or else the node itself."""
    return info(node).base or node


def has_effects(node: Node) -> bool:
    """Whether a node has to run, and just once, even if nothing reads its result."""
    about = info(node)
    return bool((about.stores and node.target is written) or (about.op and about.op.effects))


def is_overwritten(node: Node, before: Node | None = None) -> bool:
    """Whether the model goes on to write in place to this tensor's memory."""
    writes = (user for user in base_of(node).users if user.target is writable)
    return any(before is None or write < before for write in writes)


def is_random_node(node: Node) -> bool:
    op = info(node).op
    return op is not None and op.random


def is_probed(node: Node) -> bool:
    """Whether the shapes of a node's results come from a probe."""
    op = info(node).op
    return op is not None and op.steps is None and bool(op.outputs)


def writable(tensor: Tensor) -> Tensor:
    """The target of the node that begins a write in place."""
    return tensor.clone()


def written(target: Tensor, write: Any) -> Tensor:
    """The target of the node that ends one."""
    return target


def pick(result: Any, path: SealedPath) -> Tensor:
    """The target of a node that takes one tensor from a call's result."""
    return follow(result, path.steps)


def as_leaf(tensor: Tensor, requires_grad: bool) -> Tensor:
    """The target of a node that stands for `requires_grad_`."""
    return tensor.detach().requires_grad_(requires_grad)


@dataclass(frozen=True)
class AutogradFunctionCall:
    """The target of a node that calls a custom `autograd.Function`."""

    function: Any

    @property
    def __name__(self) -> str:
        return self.function.__name__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function.apply(*args, **kwargs)


class OpaqueTarget:
    """The target of a node that runs a module, or `loss_fn`, as it is. See `fxpipe.opaque`."""

    path: str
    callee: Callable[..., Any]
    reason: str  # why it could not be traced


def run_node(node: Node, args: Any, kwargs: Any, device: torch.device, instead: Any = None) -> Any:
    """Makes a node's call under the gradient and autocast modes that it was traced in."""
    with entering(info(node).context, device):
        return (instead or node.target)(*args, **kwargs)  # type: ignore[operator]


@dataclass(frozen=True)
class SealedPath:
    """A path as a node's argument, sealed so that fx does not look inside."""

    steps: KeyPath


def map_leaves(fn: Callable[[Any], Any], item: Any) -> Any:
    """Applies `fn` to everything inside a call's arguments."""
    if isinstance(item, tuple):
        return tuple([map_leaves(fn, part) for part in item])
    if isinstance(item, list):
        return [map_leaves(fn, part) for part in item]
    if isinstance(item, dict):
        return {key: map_leaves(fn, part) for key, part in item.items()}
    if isinstance(item, slice):
        return slice(*(map_leaves(fn, part) for part in (item.start, item.stop, item.step)))
    return fn(item)


def leaves_of(item: Any, kind: Any) -> list[Any]:
    """The instances of `kind` inside a call's arguments, in order."""
    found: list[Any] = []
    map_leaves(lambda leaf: found.append(leaf) if isinstance(leaf, kind) else None, item)
    return found


def concrete_arguments(
    arguments: Any, tensor: Callable[[Node], Any], point: SizePoint, device: torch.device
) -> Any:
    """A node's arguments as a real call takes them."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, Node):
            return tensor(leaf)
        if isinstance(leaf, SymbolicSize):
            return evaluate(leaf.expr, point)
        return device if leaf is LateBound.DEVICE else leaf

    return map_leaves(convert, arguments)


def reachable(start: Iterable[T], neighbours: Callable[[T], Iterable[T]]) -> set[T]:
    """`start`, its neighbours, theirs, and so on."""
    seen = set(start)
    pending = list(seen)
    while pending:
        for node in neighbours(pending.pop()):
            if node not in seen:
                seen.add(node)
                pending.append(node)
    return seen


def ancestors(nodes: Iterable[Node]) -> set[Node]:
    """The nodes and everything that they are computed from."""
    return reachable(nodes, lambda node: node.all_input_nodes)


def inputs_of(node: Node) -> list[Node]:
    """The model's inputs that a node is computed from."""
    return [source for source in ancestors([node]) if source.op == "placeholder"]


def descendants(nodes: Iterable[Node]) -> set[Node]:
    """The nodes and everything that is computed from them."""
    return reachable(nodes, lambda node: node.users)


def listing(graph: Graph, point: SizePoint | None = None) -> list[str]:
    """Equal for two traces that do the same; with a `point`, at those sizes."""

    def at_point(leaf: Any) -> Any:
        return evaluate(leaf.expr, point) if point and isinstance(leaf, SymbolicSize) else leaf

    nodes = (node for node in graph.nodes if node.op != "get_attr")
    return [f"{node.name} {map_leaves(at_point, (node.args, node.kwargs))}" for node in nodes]


def where(module: str, line: SourceLine | None) -> str:
    """A place in the user's model, for messages."""
    name = {ROOT: "the model's own forward", LOSS: "loss_fn"}.get(module, module)
    return f"{name} ({line})" if line else name


def bound_arguments(node: Node) -> dict[str, Any]:
    """The arguments of a call to a function that is written in Python, by name, with defaults."""
    call = inspect.signature(node.target).bind(*node.args, **node.kwargs)  # type: ignore[arg-type]
    call.apply_defaults()
    return call.arguments


def attention_arguments(node: Node) -> dict[str, Any]:
    """The arguments of a call to `scaled_dot_product_attention`, by name."""
    names = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
    return dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
