"""Hopper's fused backward pass over several waves of tiles, when it writes dq as it goes."""

from unittest import mock

import pytest
import torch

import fmhagen
from fmhagen.ops import lengths
from tests.kernels.backends import EMULATED_SM90, SM90, on, served
from tests.kernels.training_cases import Training

pytestmark = [on(SM90, EMULATED_SM90), pytest.mark.bounds]

WAVES = 3
# Longer than the calls that a mask sends to the two-pass kernels.
LONG = 1100


def heads_for_waves(backend, tiles_of_a_head):
    return -(-WAVES * backend.multiprocessors // tiles_of_a_head)


def assert_right_when_fused(case, memory):
    with served() as names:
        assert case.faults(memory) == []
    assert any("_fused" in name for name in names)


@pytest.mark.parametrize(
    ("dim", "features"),
    [
        pytest.param(64, {}, id="64"),
        pytest.param(72, {}, id="72"),
        pytest.param(128, {"dropout_p": 0.2}, id="128-dropout"),
    ],
)
def test_every_head_is_complete_before_it_is_written(backend, memory, dim, features):
    heads = heads_for_waves(backend, 6)
    case = Training(
        dtype="bf16", backward=True, packed=True, hdim=dim, hdim_v=dim, heads=heads, heads_kv=heads,
        lengths_q=(150, 70, 9, 0), lengths_k=(270, 0, 140, 20), **features,
    )  # fmt: skip
    assert_right_when_fused(case, memory)


def test_queries_that_no_tile_visits_get_zeros_in_a_group_of_heads(backend, memory):
    heads = heads_for_waves(backend, 4)
    case = Training(
        dtype="bf16", backward=True, packed=True, hdim=128, hdim_v=128, heads=2 * heads,
        heads_kv=heads, lengths_q=(LONG, 40), lengths_k=(130, 130), window=(-1, 0),
    )  # fmt: skip
    assert_right_when_fused(case, memory)


def test_malformed_offsets_leave_nobody_waiting(backend, memory):
    """Such sequences share sums, and some of their tiles never run."""
    heads = heads_for_waves(backend, 7)
    q, k, v, dout = (memory.randn(540, heads, 64, dtype=torch.bfloat16) for _ in range(4))
    inputs = [x.requires_grad_() for x in (q, k, v)]
    good, bad = [0, 180, 360, 540], [300, 500, 0, 10_000]
    with mock.patch.object(lengths, "offsets", lambda side, cu_seqlens, *_: cu_seqlens):
        for bounds in (bad, good), (good, bad), (good, good):
            with memory.serving_operators():
                out = fmhagen.attention_varlen(*inputs, *map(memory.ints, bounds), 180, 180)
                gradients = torch.autograd.grad(out, inputs, dout)
    assert all(each.isfinite().all() for each in gradients)
