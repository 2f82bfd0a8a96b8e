"""What could go wrong where q, k and v are e4m3. On Hopper the weights are too, past dim 64."""

import pytest
import torch

import fmhagen
from fmhagen.ops.allocation import E4M3
from fmhagen.verify import accuracy, reference
from tests.kernels import fp8
from tests.kernels.backends import CPU, EMULATED_SM90, SM90, on, served

pytestmark = on(CPU, SM90, EMULATED_SM90)
QUERIES, LONG = 130, 131_072


def attend(memory, q, k, v, **options):
    """Returns the output and its exact value, after holding it to the rule."""
    stored = [memory.place(x[None, :, None].to(E4M3)) for x in (q, k, v)]
    with served() as names:
        results = fmhagen.attention_kvcache(
            *stored, len(k), num_splits=1, return_lse=True, **options
        )
    descales = [options.pop(f"{name}_descale", 1.0) for name in "qkv"]
    real = [x.double() * descale for x, descale in zip(stored, descales, strict=True)]
    exact, plain = (
        reference.attention(*(x.to(dtype) for x in real), **options, **fp8.yardstick(names))
        for dtype in (torch.float64, torch.bfloat16)
    )
    for each in zip(("out", "lse"), results, exact, plain, strict=True):
        verdict = accuracy.judge(*each, accuracy.OUTPUT_FACTOR)
        assert verdict.ok, str(verdict)
    return results[0].double(), exact[0]


@pytest.mark.parametrize("dim", [64, 128])
def test_the_last_of_131072_keys_count_as_much_as_the_first(memory, dim):
    """Values with a mean, which one level of Hopper's FP8 sums would stop adding."""
    q, k, v = torch.randn(QUERIES, dim) / 2, torch.randn(LONG, dim), torch.randn(LONG, dim) / 4 + 1
    out, exact = attend(memory, q, k, v)
    assert (out - exact).abs().max() <= 2**-7


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("peak", [0, -1], ids=["first", "last"])
def test_many_small_weights_count_beside_a_large_one(memory, peak, dim):
    """Each is 2^-19 of the largest, which e4m3 cannot hold in the same scale."""
    keys = 16_384
    q, k, v = torch.zeros(QUERIES, dim), torch.zeros(keys, dim), torch.ones(keys, dim)
    q[:, 0], k[peak, 0], v[peak] = 8, 13, 0
    stored = [memory.place(x[None, :, None].to(E4M3)) for x in (q, k, v)]
    out = fmhagen.attention_kvcache(*stored, keys, scale=1 / 8, num_splits=1)
    share = 1 - 1 / (1 + (keys - 1) * torch.tensor(-13.0).exp().item())
    assert (out.double() / share - 1).abs().max() < 0.02


@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("deviation", [3, 8, 100])
def test_peaked_scores(memory, dim, deviation):
    q, k, v = (torch.randn(length, dim) for length in (QUERIES, 700, 700))
    attend(memory, q, k, v, causal=True, scale=deviation * dim**-0.5)


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("descale", [0.0, -0.5])
def test_a_descale_that_is_not_positive(memory, descale, dim):
    q, k, v = (torch.randn(length, dim) for length in (QUERIES, 200, 200))
    attend(memory, q, k, v, causal=True, k_descale=descale)
