"""Block states from a function, a dense mask and a BlockMask; and the FlexAttention adapter."""

import inspect
from functools import partial

import pytest
import torch
from torch.nn.attention import flex_attention as torch_flex

import fmhagen
from fmhagen.compat.flex_attention import flex_attention
from fmhagen.ops.block_states import BLOCK, FULL, HIDDEN, PARTIAL
from fmhagen.verify import reference
from tests.mods import cases
from tests.mods.cases import BATCH, HEADS, qkv
from tests.ops.calls import CPU

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")


def blocky(place, *shape):
    """A mask with hidden, partial and full blocks, whose edges miss those of the kernels."""
    coarse = torch.rand(*shape[:-2], 4, 4, device=place["device"]) < 0.5
    return coarse.repeat_interleave(260, -1).repeat_interleave(260, -2)[
        ..., : shape[-2], : shape[-1]
    ]


def check(assert_accurate, inputs, dense, **options):
    ours = partial(fmhagen.attention, return_lse=True, **options)
    assert_accurate(ours, partial(reference.attention, bias=dense), inputs)


@pytest.mark.bounds
def test_a_scan_finds_exactly_the_hidden_and_the_full_blocks(site):
    dense = blocky(site, BATCH, HEADS, 900, 1000)
    dense[0, 0, 5, 7] ^= True
    states = fmhagen.BlockList(dense, BATCH, HEADS, 900, 1000)._states
    pool = partial(torch.nn.functional.max_pool2d, kernel_size=BLOCK, ceil_mode=True)
    some, lacking = pool(dense.float()) > 0, pool((~dense).float()) > 0
    assert torch.equal(
        states, torch.where(some, torch.where(lacking, PARTIAL, FULL), HIDDEN).byte()
    )
    assert len(states.unique()) == 3


@pytest.mark.bounds
@pytest.mark.parametrize(
    "shape", [(BATCH, HEADS, 600, 800), (600, 800), (BATCH, 1, 1, 800)], ids=str
)
def test_a_dense_mask_skips_its_hidden_blocks(site, shape, assert_accurate):
    dense, inputs = blocky(site, *shape), qkv(site, 600, 800)
    check(assert_accurate, inputs, dense, bias=dense)


@pytest.mark.parametrize("argument", ["bias", "mask_mod"])
def test_values_in_hidden_blocks_are_never_read(site, argument):
    inputs, keeps = (
        qkv(site, 256, 1024),
        torch.ones(BATCH, HEADS, 256, 1024, device=site["device"]) > 0,
    )
    keeps[..., 256:768] = False
    given = {argument: keeps if argument == "bias" else fmhagen.BlockList(keeps, *keeps.shape)}
    expected = fmhagen.attention(**inputs, **given)
    inputs["v"][:, 256:768] = torch.nan
    q = inputs["q"].requires_grad_()
    out = fmhagen.attention(**inputs, **given)
    assert torch.equal(out, expected)
    assert torch.autograd.grad(out.sum(), q)[0].isfinite().all()


def test_queries_whose_only_block_is_hidden_get_a_gradient_of_zero(site, assert_accurate):
    dense = torch.ones(BATCH, HEADS, 500, 100, device=site["device"]) > 0
    dense[:, 0, BLOCK : 3 * BLOCK] = False
    check(
        assert_accurate, qkv(site, 500, 100), dense, mask_mod=fmhagen.BlockList(dense, *dense.shape)
    )


def test_a_block_list_is_a_snapshot_that_serves_many_calls(site, assert_accurate):
    ids = cases.documents(500, site, 200)
    dense = torch_flex.create_mask(cases.same_document(ids), BATCH, 1, 500, 500, site["device"])
    listed = fmhagen.BlockList(
        cases.same_document(ids), BATCH, HEADS, 500, 500, device=site["device"]
    )
    assert listed._states.shape == (BATCH, 1, 4, 4)
    ids.zero_()
    check(assert_accurate, qkv(site, 500), dense, mask_mod=listed)
    bias = blocky(site, 500, 500) | torch.eye(500, device=site["device"]).bool()
    check(assert_accurate, qkv(site, 500), dense & bias, mask_mod=listed, bias=bias)
    with pytest.raises(ValueError, match="BlockList was made for"):
        fmhagen.attention(**qkv(site, 499), mask_mod=listed)


@pytest.mark.parametrize("size", [1, 48, 128, (256, 64), 384], ids=str)
def test_the_lists_of_a_block_mask_decide_at_any_block_size(size, site, assert_accurate):
    rows, columns = size if isinstance(size, tuple) else (size, size)
    seq_q, seq_k, device = 420, 650, site["device"]
    states = torch.randint(3, (BATCH, 1, -(-seq_q // rows), -(-seq_k // columns)), device=device)

    def lists(state):
        chosen = (states == state).int()
        return chosen.sum(-1).int(), chosen.argsort(descending=True).int()

    def mask_mod(b, h, i, j):
        return (i + j) % 3 != 0

    def dense():
        fine = states.repeat_interleave(rows, 2).repeat_interleave(columns, 3)[..., :seq_q, :seq_k]
        function = torch_flex.create_mask(mask_mod, 1, 1, seq_q, seq_k, device)
        return (fine == FULL) | ((fine == PARTIAL) & function)

    mask = torch_flex.BlockMask.from_kv_blocks(
        *lists(PARTIAL), *lists(FULL), (rows, columns), mask_mod, (seq_q, seq_k)
    )
    check(assert_accurate, qkv(site, seq_q, seq_k), dense(), mask_mod=mask)
    states[states == FULL] = HIDDEN
    mask.full_kv_num_blocks.zero_()
    check(assert_accurate, qkv(site, seq_q, seq_k), dense(), mask_mod=mask)


def test_the_adapter_has_torchs_signature():
    ours, theirs = (
        inspect.signature(f).parameters for f in (flex_attention, torch_flex.flex_attention)
    )
    assert [(x.name, x.kind, x.default) for x in ours.values()] == [
        (x.name, x.kind, x.default) for x in theirs.values()
    ]


def test_the_adapter_gives_torchs_results():
    query = torch.randn(BATCH, HEADS, 70, 32)
    key, value = torch.randn(2, 1, 2, 200, 32)
    mask_mod = cases.same_document(cases.documents(200, CPU, 30))
    mask = torch_flex.create_block_mask(mask_mod, BATCH, None, 70, 200, "cpu")
    score_mod = cases.relative(cases.table(CPU))
    request = torch_flex.AuxRequest(lse=True)
    ours, theirs = (
        function(query, key, value, score_mod, mask, 0.3, True, return_aux=request)
        for function in (flex_attention, torch_flex.flex_attention)
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-5)
    assert ours[0].stride() == theirs[0].stride()
    request = torch_flex.AuxRequest(max_scores=True)  # which torch refuses on the CPU
    _, aux = flex_attention(query, key, value, None, None, 0.3, True, return_aux=request)
    scores = query @ key.repeat_interleave(2, dim=1).mT * 0.3
    torch.testing.assert_close(aux.max_scores, scores.amax(-1), rtol=1e-5, atol=1e-5)
    with pytest.raises(ValueError, match="enable_gqa"):
        flex_attention(query, key, value)
    with pytest.raises(ValueError, match="made for lengths"):
        flex_attention(query[:, :, 1:], key, value, block_mask=mask, enable_gqa=True)
