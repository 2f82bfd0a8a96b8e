"""Inputs on which other attention libraries have failed in training."""

from functools import partial
from unittest import mock

import pytest
import torch

import fmhagen
from fmhagen.ops import entry, lengths
from fmhagen.verify import accuracy, reference
from tests.kernels import sampling
from tests.kernels.backends import BACKENDS, CPU, GPU_BACKENDS, on
from tests.kernels.memory import FarMemory
from tests.kernels.training_cases import Training

BF16 = torch.bfloat16
INT_MAX = 2**31 - 1

Backward = partial(Training, dtype="bf16", backward=True)
everywhere = on(*BACKENDS)
in_both_orders = pytest.mark.parametrize("deterministic", [False, True], ids=["atomic", "ordered"])


def run(memory, function, q, k, v):
    """Out, LSE and the gradients, all written into poisoned memory."""
    dout = memory.randn(*q.shape[:-1], v.shape[-1], dtype=q.dtype)
    with memory.serving_operators():
        return accuracy.differentiate(function, {"q": q, "k": k, "v": v}, {"out": dout})


def packed(memory, bounds_q, bounds_k, longest, **options):
    return partial(
        fmhagen.attention_varlen,
        cu_seqlens_q=memory.ints(bounds_q),
        cu_seqlens_k=memory.ints(bounds_k),
        max_seqlen_q=longest,
        max_seqlen_k=longest,
        return_lse=True,
        **options,
    )


@everywhere
@in_both_orders
@pytest.mark.bounds
def test_causal_rows_before_the_first_key_give_zeros(memory, deterministic):
    q, k, v = (memory.randn(2, rows, 2, 64, dtype=BF16) for rows in (300, 70, 70))
    attend = partial(entry.attend, causal=True, deterministic=deterministic)
    results = run(memory, attend, q, k, v)
    assert not results["out"][:, :230].any() and not results["dq"][:, :230].any()
    assert results["lse"][..., :230].isneginf().all() and results["lse"][..., 230:].isfinite().all()
    assert all(results[name].isfinite().all() for name in ("out", "dq", "dk", "dv"))


@everywhere
@pytest.mark.bounds
@pytest.mark.parametrize("rows_k", [49, 77, 128])
@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (20, 5)], ids=str)
def test_dq_is_whole_where_one_tile_holds_all_the_keys(memory, rows_k, window):
    """Such a tile writes dq itself, and visits only the queries that see a key."""
    for rows_q, top_left in (60, False), (1100, False), (1100, True):
        case = Backward(
            lengths_q=(rows_q, 3, rows_q), lengths_k=(rows_k, 0, 9), packed=True, heads_kv=1,
            window=window, top_left=top_left,
        )  # fmt: skip
        assert case.faults(memory) == []


@everywhere
@pytest.mark.parametrize("key", [0, 150, 299])
def test_a_key_that_takes_all_the_weight_passes_its_value_on_unchanged(memory, key):
    q, k, v = (memory.randn(1, 300, 2, 64, dtype=BF16) for _ in range(3))
    q[..., 1:] *= 0.05
    q[..., 0], k[..., 0] = 8, 0
    k[:, key, :, 0] = 20
    v.copy_(v.sign() * (1.5 + v.abs() / 16))  # where a relative error soonest changes a bit
    out, _ = entry.attend(q, k, v)
    assert torch.equal(out, v[:, key, None].expand_as(out))


@everywhere
@pytest.mark.parametrize("kind", ["mask", "bias"])
def test_a_row_that_is_wholly_hidden_gives_zeros(memory, kind):
    q, k, v = (memory.randn(1, 150, 2, 64, dtype=BF16) for _ in range(3))
    visible = torch.ones(150, 150, dtype=torch.bool, device=memory.device)
    visible[[0, 77, 149]] = False
    bias = visible if kind == "mask" else visible.float().log()
    results = run(memory, partial(entry.attend, bias=bias), q, k, v)
    assert not results["out"][:, [0, 77, 149]].any() and not results["dq"][:, [0, 77, 149]].any()
    assert results["lse"].isneginf().sum() == 2 * 3
    assert all(results[name].isfinite().all() for name in ("out", "dq", "dk", "dv"))


@everywhere
@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
def test_the_lowest_float_hides_a_key_as_transformers_masks_expect(memory, dtype):
    q, k, v = (memory.randn(1, 200, 2, 64, dtype=BF16) for _ in range(3))
    visible = torch.ones(200, 200, dtype=torch.bool, device=memory.device).tril()
    visible[:, :140] = False  # left padding, which leaves the first rows no key at all
    bias = torch.zeros_like(visible, dtype=dtype).masked_fill(~visible, torch.finfo(dtype).min)
    results = run(memory, partial(entry.attend, bias=bias), q, k, v)
    exact, plain = (
        reference.attention(q.to(to), k.to(to), v.to(to), bias=visible)[0][:, 140:]
        for to in (torch.float64, BF16)
    )
    assert accuracy.judge("out", results["out"][:, 140:], exact, plain, accuracy.OUTPUT_FACTOR).ok
    assert all(results[name].isfinite().all() for name in ("out", "dq", "dk", "dv"))


@everywhere
@pytest.mark.parametrize(
    ("batch", "rows_q", "rows_k", "heads"), [(0, 5, 5, 2), (2, 0, 5, 2), (2, 5, 0, 2), (2, 5, 5, 0)]
)
def test_an_empty_dimension(memory, batch, rows_q, rows_k, heads):
    q = memory.randn(batch, rows_q, heads, 64, dtype=BF16)
    k, v = (memory.randn(batch, rows_k, 2, 64, dtype=BF16) for _ in range(2))
    results = run(memory, entry.attend, q, k, v)
    assert results["out"].shape == q.shape and results["lse"].shape == (batch, heads, rows_q)
    assert results.pop("lse").isneginf().all()
    assert not any(each.any() for each in results.values())


@everywhere
@pytest.mark.bounds
@pytest.mark.parametrize(
    ("lengths_q", "lengths_k"),
    [((0, 70, 0), (0, 90, 0)), ((40, 0, 130), (0, 50, 20)), ((9, 0), (0, 9))],
    ids=["empty", "one_side_empty", "no_scores"],
)
def test_empty_packed_sequences(memory, lengths_q, lengths_k):
    case = Backward(lengths_q=lengths_q, lengths_k=lengths_k, packed=True, spare_rows=3)
    assert case.faults(memory) == []


@everywhere
@in_both_orders
def test_keys_that_no_query_sees_get_gradients_of_exactly_zero(memory, deterministic):
    bounds_q, bounds_k = [0, 0, 1208, 2048, 2048], [0, 2538, 4280, 5120, 8192]
    q = memory.randn(2048, 4, 256, dtype=BF16)
    k, v = (memory.randn(8192, 1, 256, dtype=BF16) for _ in range(2))
    attend = packed(memory, bounds_q, bounds_k, 3072, causal=True, deterministic=deterministic)
    results = run(memory, attend, q, k, v)
    for gradient in results["dk"], results["dv"]:
        assert not gradient[:2538].any() and not gradient[5120:].any()
        assert gradient.isfinite().all() and gradient[2538:5120].any(dim=-1).all()


@everywhere
@pytest.mark.parametrize(
    ("rows_q", "rows_k", "top_left", "keys_seen"),
    [
        (2, 5, False, [4, 5]),
        (2, 5, True, [1, 2]),
        (5, 2, False, [0, 0, 0, 1, 2]),
        (5, 2, True, [1, 2, 2, 2, 2]),
    ],
)
def test_where_the_causal_diagonal_lies(memory, rows_q, rows_k, top_left, keys_seen):
    q, k = (memory.randn(1, rows, 1, 64, dtype=BF16) for rows in (rows_q, rows_k))
    _, lse = entry.attend(q * 0, k, k, causal=True, top_left=top_left)
    assert lse.exp().round().flatten().tolist() == keys_seen


@everywhere
@in_both_orders
def test_a_single_key_passes_its_value_on_and_gets_no_gradient(memory, deterministic):
    q, k, v = (memory.randn(2, rows, 2, 64, dtype=BF16) for rows in (130, 1, 1))
    results = run(memory, partial(entry.attend, deterministic=deterministic), q, k, v)
    assert torch.equal(results["out"], v.expand_as(q))
    # Each of 130 rows may add the fp32 rounding of two sums of 64 products.
    assert max(results["dq"].abs().max(), results["dk"].abs().max()) < 130 * 64 * 2**-24


@everywhere
@pytest.mark.parametrize("layout", ["heads_first", "dim_first", "unaligned"])
def test_a_later_call_honours_other_strides(new_memory, layout):
    case = partial(Backward, lengths_q=(70,), lengths_k=(90,), hdim=256, hdim_v=256)
    assert case().faults(new_memory()) == []
    assert case(layouts=(layout, layout, "contiguous")).faults(new_memory()) == []


@everywhere
@pytest.mark.parametrize(
    ("axis", "fields"),
    [
        pytest.param(0, {}, id="batch"),
        pytest.param(1, {}, id="rows"),
        pytest.param(2, {}, id="heads"),
        pytest.param(0, {"packed": True}, id="packed_rows"),
        pytest.param(1, {"deterministic": True}, id="rows_ordered"),
        pytest.param(2, {"bias": "bf16", "dbias": True}, id="bias_rows"),
    ],
)
@pytest.mark.huge
def test_offsets_past_2_to_the_31(backend, large_memory, axis, fields):
    large_memory(8)
    rows = (50,) * 5 if fields.get("packed") else (200 if axis == 1 else 40,) * 5
    case = Backward(lengths_q=rows, lengths_k=rows, heads=10, heads_kv=5, **fields)
    assert case.faults(FarMemory(backend.device, axis)) == []


def repeated_faults(backend, shape, axis, as_packed=False, **options):
    """Judge a call whose inputs repeat along the batch or the heads, so need no memory."""
    one = [1 if index == axis else size for index, size in enumerate(shape)]
    q, k, v, dout = (torch.randn(one, device=backend.device).to(BF16) for _ in range(4))
    inputs, upstream = {"q": q, "k": k, "v": v}, {"out": dout}
    plain = partial(reference.attention, causal=True)
    expected = accuracy.expect(plain, inputs, upstream)

    def attend(**tensors):
        if not as_packed:
            return entry.attend(**tensors, causal=True, **options)
        batch, rows = shape[:2]
        bounds = torch.arange(batch + 1, device=backend.device) * rows
        flat = [x.flatten(0, 1) for x in tensors.values()]
        out, lse = fmhagen.attention_varlen(
            *flat, bounds, bounds, rows, rows, causal=True, return_lse=True
        )
        return out.view(shape), lse.unflatten(1, (batch, rows)).transpose(0, 1)

    wide = [{name: x.expand(shape) for name, x in each.items()} for each in (inputs, upstream)]
    results, faults = accuracy.differentiate(attend, *wide), []
    # Any wrong element moves the least or the greatest along the axis, and NaN moves both.
    for extreme in torch.amin, torch.amax:
        reduced = {
            name: extreme(x, dim=min(axis, 1) if name == "lse" else axis, keepdim=True)
            for name, x in results.items()
        }
        faults += sampling.rule_faults(reduced, *expected)
    return faults


@everywhere
@pytest.mark.parametrize("many", ["sequences", "packed_sequences", "heads"])
@pytest.mark.huge
def test_more_than_65535_sequences_or_heads(backend, large_memory, many):
    large_memory(12)
    rows, heads, dim = (3, 1, 8) if backend is CPU else (8, 4, 64)
    shape, axis = ((1, rows, 65540, dim), 2) if many == "heads" else ((65540, rows, heads, dim), 0)
    assert repeated_faults(backend, shape, axis, as_packed=many == "packed_sequences") == []


@on(*GPU_BACKENDS)
@in_both_orders
@pytest.mark.parametrize("rows", [2, 128], ids=["padded_workspace", "every_tensor"])
def test_results_and_workspaces_of_more_than_2_to_the_31(
    backend, large_memory, rows, deterministic
):
    large_memory(30)
    assert repeated_faults(backend, (8300, rows, 16, 128), 0, deterministic=deterministic) == []


malformed = pytest.mark.parametrize(
    "bounds",
    [
        pytest.param([0, 150, 40, 200], id="falling"),
        pytest.param([0, 70, 900, 100_000], id="past_the_end"),
        pytest.param([-300, -5, 60, 200], id="negative"),
        pytest.param([INT_MAX, -INT_MAX - 1, INT_MAX, 0], id="extreme"),
        pytest.param([0, 190, 195, 200], id="longer_than_stated"),
    ],
)


@everywhere
@malformed
def test_malformed_offsets_on_the_host_raise(memory, bounds):
    q = memory.randn(200, 2, 64, dtype=BF16)
    bad, good = (torch.tensor(each, dtype=torch.int32) for each in (bounds, [0, 70, 140, 200]))
    for name, offsets in ("cu_seqlens_q", (bad, good)), ("cu_seqlens_k", (good, bad)):
        with pytest.raises(ValueError, match=name):
            fmhagen.attention_varlen(q, q, q, *offsets, 80, 80)


@everywhere
@in_both_orders
@pytest.mark.bounds
@malformed
def test_malformed_offsets_that_the_host_cannot_see_stay_in_bounds(memory, bounds, deterministic):
    q, k, v = (memory.randn(200, 2, 64, dtype=BF16) for _ in range(3))
    good = [0, 70, 140, 200]
    with mock.patch.object(lengths, "offsets", lambda side, cu_seqlens, *_: cu_seqlens):
        for bounds_q, bounds_k in (bounds, good), (good, bounds), (bounds, bounds):
            attend = packed(
                memory, bounds_q, bounds_k, 80, causal=True, deterministic=deterministic
            )
            run(memory, attend, q, k, v)
    assert memory.damage() == []
    results = run(memory, packed(memory, good, good, 80), q, k, v)
    assert all(each.isfinite().all() for each in results.values())
