"""Lets JAX trace cuDNN's kernels on a machine with no GPU. They still cannot be compiled or run.

While it traces, JAX asks the CUDA libraries three things, which get fixed answers here.
"""

import pytest
from jax._src.cudnn import fused_attention_stablehlo as fused_attention
from jax.experimental import rnn


def _lstm_sizes(input_size, hidden_size, layers, batch, length, dropout, bidirectional, tf32):
    """The workspace and the reserve space. A real one need not be proportional to the batch."""
    outputs = layers * batch * length * hidden_size * (1 + bidirectional)
    return 4 * outputs, 6 * outputs + 1021


@pytest.fixture
def traceable_cudnn(monkeypatch):
    monkeypatch.setattr(fused_attention, "check_cudnn_version", lambda: 91200)
    monkeypatch.setattr(fused_attention, "check_compute_capability", lambda least: True)
    name = "compute_rnn_workspace_reserve_space_sizes"
    monkeypatch.setattr(rnn.gpu_rnn, name, _lstm_sizes, raising=False)
