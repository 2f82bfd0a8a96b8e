"""Prompts and decodes in one call over a cache, and results that go into the caller's `out`."""

import pytest
import torch

from tests.ops import calls

WITH_OUT = (calls.decode, calls.ragged_append, calls.fp8_append, calls.fp8_latent)


def test_a_sequence_gets_the_same_bits_as_alone(place):
    call = calls.ragged_append(place).changed(split_size=16)
    together, lse = call.cloned()(return_lse=True)
    for index, (start, end) in enumerate(call["cu_seqlens_q"].unfold(0, 2, 1).tolist()):
        own = {name: call[name][None, start:end] for name in "qkv"}
        own |= {name: call[name][index : index + 1] for name in ("cache_seqlens", "block_table")}
        alone = call.cloned()(**own, cu_seqlens_q=None, max_seqlen_q=None, return_lse=True)
        torch.testing.assert_close(
            alone, (together[None, start:end], lse[None, :, start:end]), rtol=0, atol=0
        )


def test_rows_past_the_last_offset_are_not_appended_and_get_zeros(place):
    offsets = calls.indices([0, 1, 4], place)
    call = calls.ragged_append(place).changed(cu_seqlens_q=offsets, split_size=16)
    padded, exact = call.cloned(), call.cloned()
    out = padded()
    assert torch.equal(out[:4], exact(**{name: call[name][:4] for name in "qkv"}))
    assert not out[4:].any() and torch.equal(padded["k_cache"], exact["k_cache"])


@pytest.mark.parametrize("make", WITH_OUT)
@pytest.mark.parametrize("how", ["eager", "compiled", "strided", "function"])
def test_out_is_filled_and_returned(place, make, how):
    call = make(place)
    if how == "function" and make is not calls.fp8_latent:
        call = call.changed(mask_mod=lambda b, h, i, j: j <= i)
    expected = call.cloned()()
    function = call.function
    if how == "compiled":
        function = torch.compile(function, fullgraph=True, backend="aot_eager")
    for _ in range(2):  # the second is a replay
        out = torch.full_like(expected, torch.nan)
        if how == "strided":
            out = out.mT.contiguous().mT
        assert function(**call.cloned().arguments, out=out) is out
        assert torch.equal(out, expected)


def test_a_backward_pass_through_out_raises(place):
    call = calls.decode(place)
    out = call(q=call["q"].requires_grad_(), out=torch.empty_like(call["q"]))
    with pytest.raises(NotImplementedError, match="no backward"):
        out.sum().backward()


@pytest.mark.parametrize("mask_mod", [None, lambda b, h, i, j: j <= i])
@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        (lambda x: {"out": x["q"][1:].clone()}, ValueError, "out must have shape"),
        (lambda x: {"out": x["q"].double()}, TypeError, "out must be torch.float32"),
        (lambda x: {"max_seqlen_q": None}, ValueError, "must be given together"),
        (lambda x: {"max_seqlen_q": 3}, ValueError, "but max_seqlen_q is 3"),
        (lambda x: {"k": x["k"][1:], "v": x["v"][1:]}, ValueError, "k must have shape"),
        (lambda x: {"cache_seqlens": x["cache_seqlens"] + 50}, ValueError, "capacity is 64"),
        (
            lambda x: {name: x[name][:37] for name in ("rotary_cos", "rotary_sin")},
            ValueError,
            "the call needs 38",
        ),
    ],
)
def test_a_bad_call_leaves_the_cache_alone(change, error, words, mask_mod):
    call = calls.ragged_append(calls.CPU)
    before = call["k_cache"].clone()
    with pytest.raises(error, match=words):
        call(**change(call), mask_mod=mask_mod)
    assert torch.equal(call["k_cache"], before)


def test_out_may_not_be_the_query():
    call = calls.decode(calls.CPU)
    with pytest.raises(ValueError, match="q shares memory with out"):
        call(out=call["q"])
