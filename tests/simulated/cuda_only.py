"""Kernels that code calls on any accelerator, and that the CPU does not have."""

import torch

_library = torch.library.Library("aten", "IMPL")


def register():
    _library.impl("histc", _histc, "PrivateUse1")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        _library.impl("_thnn_fused_lstm_cell", _lstm_cell, key)
        _library.impl("_thnn_fused_gru_cell", _gru_cell, key)


def _histc(values, bins=100, min=0, max=0):
    """The CPU's takes no integers."""
    counts = values.new_empty(bins, dtype=torch.float64)
    return torch.histc(values.double(), bins, min, max, out=counts).to(values.dtype)


def _lstm_cell(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    gates = _biased(from_input, input_bias) + _biased(from_hidden, hidden_bias)
    admit, forget, candidate, output = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return output.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
    x, h = (
        _biased(from_input, input_bias).chunk(3, 1),
        _biased(from_hidden, hidden_bias).chunk(3, 1),
    )
    reset, update = (x[0] + h[0]).sigmoid(), (x[1] + h[1]).sigmoid()
    candidate = (x[2] + reset * h[2]).tanh()
    return candidate + update * (hidden - candidate), hidden.new_empty(
        len(hidden), 5 * hidden.shape[1]
    )


def _biased(gates, bias):
    return gates if bias is None else gates + bias
