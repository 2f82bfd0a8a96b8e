"""Inputs on which other attention libraries have failed in serving."""

from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import accumulate
from unittest import mock

import pytest
import torch

import fmhagen
from fmhagen.ops import lengths
from fmhagen.verify import accuracy, reference
from tests.kernels.backends import BACKENDS, CPU, on
from tests.kernels.memory import FarMemory, bits
from tests.kernels.serving_cases import Serving
from tests.kernels.sparse_cases import Sparse

BF16 = torch.bfloat16
INT_MAX = 2**31 - 1

Cached = partial(Serving, dtype="bf16", heads=8, heads_kv=2)
Latent = partial(Serving, dtype="bf16", latent=True, heads=16, heads_kv=1, hdim=576, hdim_v=512)
pytestmark = on(*BACKENDS)


def assert_right(out, q, k, v, **options):
    exact, plain = (
        reference.attention(q.to(to), k.to(to), v.to(to), **options)[0]
        for to in (torch.float64, q.dtype)
    )
    verdict = accuracy.judge("out", out, exact, plain, accuracy.CACHE_FACTOR)
    assert verdict.ok, str(verdict)


@contextmanager
def unseen_by_the_host():
    """Let the CPU's kernels get what a GPU's do, and what a C caller may give them."""
    checks = ("check_room", "check_pages", "check_rows", "check_leftpad")
    with mock.patch.multiple(lengths, **dict.fromkeys(checks, mock.DEFAULT)):
        yield


# Every Serving case has NaN in its unused slots and garbage in its unused block-table entries.
@pytest.mark.bounds
@pytest.mark.parametrize(
    "case",
    [
        Cached(lengths=(32, 64, 96, 48), lengths_q=(1,) * 4, capacity=128),
        Cached(lengths=(33, 0, 97), lengths_q=(40,) * 3, capacity=320, page_size=16),
        Cached(lengths=(90, 70), lengths_q=(1, 1), capacity=128, leftpad=(37, 70)),
        Latent(lengths=(13,), lengths_q=(1,), capacity=32, page_size=4),
        Latent(lengths=(13, 0, 65), lengths_q=(2,) * 3, capacity=256, page_size=64, heads=128),
    ],
    ids=["contiguous", "paged", "left_padding", "latent_small_pages", "latent"],
)
def test_unused_slots_and_table_entries_never_reach_a_result(memory, case):
    assert case.faults(memory) == []


@pytest.mark.bounds
@pytest.mark.parametrize("splits", [{"num_splits": 128}, {"split_size": 64}], ids=str)
def test_empty_splits_merge_to_zero_and_minus_infinity(memory, splits):
    q = memory.randn(3, 5, 8, 64, dtype=BF16)
    cache = memory.randn(3, 1024, 2, 64, dtype=BF16)
    with memory.serving_operators():
        out, lse = fmhagen.attention_kvcache(
            q, cache, cache, memory.ints([0, 2, 1000]), causal=True, return_lse=True, **splits
        )
    assert not out[0].any() and not out[1, :3].any()
    assert lse[0].isneginf().all() and lse[1, :, :3].isneginf().all()
    assert_right(out[1:2], q[1:2], cache[1:2, :2], cache[1:2, :2], causal=True)
    assert_right(out[2:], q[2:], cache[2:, :1000], cache[2:, :1000], causal=True)


@pytest.mark.bounds
@pytest.mark.parametrize("fraction", [1, 8], ids=["full", "mostly_empty"])
def test_a_large_cache_is_shared_out_whole_however_full_it_is(backend, memory, fraction):
    """Long shares taper over two waves of workers, and short ones leave the second wave idle."""
    capacity = 2048 * backend.multiprocessors
    parts = (0.97, 0, 0.004, 0.31, 0.013, 0.55)
    lengths = tuple(int(part * capacity / fraction) for part in parts)
    case = Cached(lengths=lengths, lengths_q=(1,) * len(parts), capacity=capacity, page_size=16)
    assert case.faults(memory) == []


@pytest.mark.bounds
@pytest.mark.parametrize("keys", ["paged", "sparse", "sparse_fp8"])
def test_mla_takes_short_sequences_one_after_another(backend, memory, keys):
    """A thread block loads a sequence's first keys while it still writes the output of the last."""
    batch, longest = 3 * backend.multiprocessors, 400
    if keys == "paged":
        used = tuple(torch.randint(longest, (batch,)).tolist())
        case = Latent(lengths=used, lengths_q=(1,) * batch, capacity=448, page_size=64, heads=2)
    else:
        case = Sparse(
            dtype="bf16", heads=2, heads_kv=1, hdim=576, hdim_v=512, queries=batch, max_scores=True,
            topks=(longest,), with_lengths=(True, False), in_fp8=keys == "sparse_fp8",
        )  # fmt: skip
    assert case.faults(memory) == []


@pytest.mark.parametrize("page_size", [0, 16])
@pytest.mark.parametrize("rotary", [False, True], ids=["plain", "rotary"])
def test_decoding_token_by_token_equals_one_causal_prefill(memory, page_size, rotary):
    batch, prompt, tokens, capacity = 2, 30, 70, 80
    q = memory.randn(batch, tokens, 8, 64, dtype=BF16)
    k, v = (memory.randn(batch, tokens, 2, 64, dtype=BF16) for _ in range(2))
    outer, options = (batch, capacity), {"causal": True}
    if page_size:
        outer = (batch * capacity // page_size, page_size)
        options["block_table"] = memory.ints(torch.randperm(outer[0]).view(batch, -1))
    if rotary:
        angles = torch.rand(capacity, 16, device=memory.device) * 6.28
        options |= {"rotary_cos": angles.cos(), "rotary_sin": angles.sin()}
    caches, steps = [memory.empty((*outer, 2, 64), BF16) for _ in range(2)], []
    for start, end in [(0, prompt), *((at, at + 1) for at in range(prompt, tokens))]:
        new = {"k": k[:, start:end], "v": v[:, start:end]}
        steps.append(fmhagen.attention_kvcache(q[:, start:end], *caches, start, **new, **options))
    if rotary:
        tables = angles.cos(), angles.sin(), torch.arange(tokens, device=memory.device)
        q, k = (reference.rotate(x.float(), *tables, interleaved=True).to(BF16) for x in (q, k))
    decoded, prefilled = torch.cat(steps, dim=1), fmhagen.attention(q, k, v, causal=True)
    assert_right(decoded, q, k, v, causal=True)
    torch.testing.assert_close(decoded, prefilled, atol=2**-7, rtol=2**-7)


def test_latent_decoding_token_by_token_equals_all_tokens_at_once(memory):
    q, cache = memory.randn(1, 6, 16, 576, dtype=BF16), memory.randn(2, 64, 1, 576, dtype=BF16)
    decode = partial(fmhagen.mla_decode, kv_cache=cache, block_table=memory.ints([[0, 1]]))
    steps = [decode(q[:, at : at + 1], cache_seqlens=memory.ints([62 + at])) for at in range(6)]
    keys = cache.view(1, 128, 1, 576)[:, :67]
    for out in torch.cat(steps, dim=1), decode(q, cache_seqlens=memory.ints([67]), causal=True):
        assert_right(out, q, keys, keys[..., :512], causal=True)


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("latent", [False, True], ids=["kvcache", "latent"])
def test_with_a_split_size_a_row_does_not_depend_on_its_batch(memory, latent, rows):
    heads, heads_kv, dim = (16, 1, 576) if latent else (8, 2, 128)
    seqlens, page_size = [1500, 3, 0, 700, 2048, 257, 64, 1023, 256], 64
    q = memory.randn(len(seqlens), rows, heads, dim, dtype=BF16)
    cache = memory.randn(40, page_size, heads_kv, dim, dtype=BF16)
    table = torch.randint(40, (len(seqlens), 2048 // page_size))

    def decode(chosen):
        pages = max(seqlens[index] for index in chosen) // page_size + 1
        arguments = {
            "block_table": memory.ints(table[chosen, :pages]),
            "cache_seqlens": memory.ints([seqlens[index] for index in chosen]),
        }
        call = fmhagen.mla_decode if latent else partial(fmhagen.attention_kvcache, v_cache=cache)
        return call(q[chosen], cache, **arguments, causal=True, split_size=256, return_lse=True)

    together = decode([*range(len(seqlens))] * 4)
    for index in range(len(seqlens)):
        for alone, among_others in zip(decode([index]), together, strict=True):
            assert torch.equal(bits(alone[0]), bits(among_others[index]))


@pytest.mark.parametrize("latent", [False, True], ids=["kvcache", "latent"])
def test_with_a_split_size_decodes_and_prompts_do_not_depend_on_each_other(memory, latent):
    heads, heads_kv, dim = (8, 1, 576) if latent else (8, 2, 64)
    counts, seqlens = [1, 150, 3, 0, 32, 33, 7, 1], [600, 400, 300, 20, 290, 33, 500, 257]
    queries = memory.randn(sum(counts), heads, dim, dtype=BF16).split(counts)
    cache = memory.randn(40, 16, heads_kv, dim, dtype=BF16)
    table = torch.randint(40, (len(seqlens), 40))

    def attend(chosen, q, **packing):
        call = fmhagen.mla_decode if latent else partial(fmhagen.attention_kvcache, v_cache=cache)
        lengths = memory.ints([seqlens[index] for index in chosen])
        pages = {"block_table": memory.ints(table[chosen]), "cache_seqlens": lengths}
        return call(q, cache, **pages, **packing, causal=True, split_size=128)

    packing = {"cu_seqlens_q": memory.ints([0, *accumulate(counts)]), "max_seqlen_q": max(counts)}
    together = attend([*range(len(counts))], torch.cat(queries), **packing).split(counts)
    for index, q in enumerate(queries):
        assert torch.equal(bits(attend([index], q[None])[0]), bits(together[index])), index


@pytest.mark.bounds
@pytest.mark.parametrize("dim", [64, 112, 256])
@pytest.mark.parametrize(
    "fields",
    [
        {"page_size": 16},
        {"page_size": 1, "sinks": True},
        {"page_size": 24, "window": (130, 0), "appended": 200},
        {"page_size": 240, "leftpad": (64, 5, 0, 16, 0, 3), "softcap": 30.0},
        {"batch_index": True, "leftpad": (3, 5, 0, 16, 0, 3), "window": (-1, -1)},
        {"page_size": 16, "fp8": "qkv", "appended": 200},
        {"page_size": 4, "fp8": "qkv", "window": (130, 0), "sinks": True},
        {"page_size": 16, "fp8": "kv", "appended": 200},
        {"page_size": 4, "fp8": "kv", "window": (130, 0), "sinks": True},
    ],
    ids=[
        *("pages_of_16", "pages_of_1", "window", "leftpad", "contiguous"),
        *("fp8", "fp8_gathered", "fp8_cache", "fp8_cache_gathered"),
    ],
)
def test_prompts_and_decodes_in_one_call(memory, dim, fields):
    sizes = {"lengths_q": (200, 1, 0, 70, 40, 5), "lengths": (420, 300, 9, 131, 0, 450)}
    step = Cached(**sizes, capacity=720, packed=True, hdim=dim, hdim_v=dim, window=(-1, 0))
    # With more splits, a call this small would leave the prompts to the split-KV kernel too.
    assert replace(step, num_splits=1, **fields).faults(memory) == []


def test_a_batch_of_hundreds_of_prompts(memory):
    counts = tuple(3 if index % 17 == 0 else 1 for index in range(300))
    lengths = tuple(index * 7 % 40 for index in range(300))
    sizes = {"heads": 64, "heads_kv": 1, "hdim": 8, "hdim_v": 8, "capacity": 48, "num_splits": 1}
    assert Cached(**sizes, lengths_q=counts, lengths=lengths, packed=True).faults(memory) == []


@pytest.mark.bounds
@pytest.mark.parametrize("bounds", [[0, 200, 0, 200], [INT_MAX, -5, 100_000, 0]], ids=str)
def test_wild_offsets_of_prompts_stay_in_bounds(memory, bounds):
    q, cache = memory.randn(200, 8, 64, dtype=BF16), memory.randn(3, 256, 2, 64, dtype=BF16)
    unchecked = mock.patch.object(lengths, "offsets", lambda side, cu_seqlens, *_: cu_seqlens)
    packing = {"cu_seqlens_q": memory.ints(bounds), "max_seqlen_q": 200, "num_splits": 1}
    with unchecked, memory.serving_operators():
        fmhagen.attention_kvcache(q, cache, cache, memory.ints([256, 70, 200]), **packing)
    assert memory.damage() == []


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"cache_seqlens": [20, 32]}, "capacity is 32"),
        ({"cache_seqlens": [20, 31], "block_table": [[0], [1]]}, "capacity is 32"),
        ({"cache_seqlens": [20, 20], "block_table": [[0], [2]]}, "the cache has 2 pages"),
        ({"cache_seqlens": [20, 20], "block_table": [[0], [-1]]}, "the cache has 2 pages"),
        ({"cache_seqlens": [20, 20], "cache_batch_idx": [0, 2]}, "the cache has 2 rows"),
    ],
    ids=["full", "paged_and_full", "page_too_high", "negative_page", "row_too_high"],
)
def test_a_bad_append_that_the_host_can_see_raises_and_writes_nothing(memory, arguments, words):
    new = memory.randn(2, 2, 2, 64, dtype=BF16)
    caches = [memory.empty((2, 32, 2, 64), BF16) for _ in range(2)]
    on_host = {name: torch.tensor(x, dtype=torch.int32) for name, x in arguments.items()}
    with pytest.raises(ValueError, match=words):
        fmhagen.attention_kvcache(new, *caches, k=new, v=new, **on_host)
    assert all(cache.isnan().all() for cache in caches)


@pytest.mark.bounds
@pytest.mark.parametrize("paged", [False, True], ids=["contiguous", "paged"])
def test_an_append_past_capacity_writes_only_what_fits(memory, paged):
    q = memory.randn(3, 4, 4, 64, dtype=BF16)
    new = memory.randn(3, 4, 2, 64, dtype=BF16)
    caches = [memory.randn(3, 32, 2, 64, dtype=BF16) for _ in range(2)]
    expected = [cache.clone() for cache in caches]
    for cache in expected:
        cache[1, 30:] = new[1, :2]
    table = memory.ints([[0], [1], [2]]) if paged else None
    with unseen_by_the_host(), memory.serving_operators():
        seqlens = memory.ints([32, 30, INT_MAX])
        out = fmhagen.attention_kvcache(q, *caches, seqlens, k=new, v=new, block_table=table)
    assert all(map(torch.equal, caches, expected))
    assert_right(out, q, *expected)


@pytest.mark.bounds
@pytest.mark.parametrize("wild", [4, -1, INT_MAX, -INT_MAX - 1])
@pytest.mark.parametrize("where", ["block_table", "cache_batch_idx", "cache_leftpad", "length"])
def test_wild_indices_that_the_host_cannot_see_stay_in_bounds(memory, where, wild):
    """The second sequence is sound. NaN in the first's result would be a read of a guard."""
    q, new = memory.randn(2, 2, 4, 64, dtype=BF16), memory.randn(2, 2, 2, 64, dtype=BF16)
    caches = [memory.randn(4, 32, 2, 64, dtype=BF16) for _ in range(2)]
    before = caches[0].clone()
    arguments = {
        "block_table": {"block_table": [[wild], [1]]},
        "cache_batch_idx": {"cache_batch_idx": [wild, 1]},
        "cache_leftpad": {"cache_leftpad": [wild, 0]},
        "length": {"cache_seqlens": [wild, 20]},
    }[where]
    arguments = {n: memory.ints(x) for n, x in ({"cache_seqlens": [20, 20]} | arguments).items()}
    with unseen_by_the_host(), memory.serving_operators():
        out = fmhagen.attention_kvcache(q, *caches, k=new, v=new, **arguments)
    assert out.isfinite().all() and torch.equal(caches[0][2:], before[2:])
    assert_right(out[1:], q[1:], *(cache[1:2, :22] for cache in caches))


@pytest.mark.bounds
@pytest.mark.parametrize("wild", [-1, INT_MAX, -INT_MAX - 1])
def test_wild_latent_pages_and_lengths_stay_in_bounds(memory, wild):
    q, cache = memory.randn(3, 1, 16, 576, dtype=BF16), memory.randn(2, 64, 1, 576, dtype=BF16)
    table, seqlens = memory.ints([[wild, 2], [0, 1], [1, 0]]), memory.ints([100, wild, 50])
    with unseen_by_the_host(), memory.serving_operators():
        out = fmhagen.mla_decode(q, cache, table, seqlens)
    assert out.isfinite().all()
    assert_right(out[2:], q[2:], cache[1:, :50], cache[1:, :50, :, :512])


@pytest.mark.parametrize(
    ("axis", "case"),
    [
        (0, Cached(lengths=(100,) * 4, lengths_q=(2,) * 4, capacity=112, page_size=16, appended=2)),
        (1, Cached(lengths=(190, 60), lengths_q=(5, 5), capacity=200, appended=5, rotary_dim=32)),
        (2, Cached(lengths=(90, 60), lengths_q=(2, 2), capacity=100, heads_kv=4, appended=2)),
        (0, Latent(lengths=(250,) * 4, lengths_q=(2,) * 4, capacity=256, page_size=64)),
    ],
    ids=["pages", "slots", "heads", "latent_pages"],
)
@pytest.mark.huge
def test_offsets_past_2_to_the_31(backend, large_memory, axis, case):
    large_memory(8)
    assert case.faults(FarMemory(backend.device, axis)) == []


@pytest.mark.parametrize(("batch", "heads"), [(65540, 1), (1, 65540)], ids=["sequences", "heads"])
@pytest.mark.huge
def test_more_than_65535_sequences_or_heads(backend, batch, heads):
    dim = 8 if backend is CPU else 64
    q, k, v = (
        torch.randn(batch, rows, heads, dim, device=backend.device).to(BF16) for rows in (1, 4, 4)
    )
    caches = [torch.cat([x[:, :3], x[:, 3:] * torch.nan], dim=1) for x in (k, v)]
    assert_right(fmhagen.attention_kvcache(q, *caches, 3, k=k[:, 3:], v=v[:, 3:]), q, k, v)


@pytest.mark.huge
def test_more_than_65535_latent_sequences(backend):
    q = torch.randn(65540, 1, 1, 576, device=backend.device, dtype=BF16)
    cache = torch.randn(1, 64, 1, 576, device=backend.device, dtype=BF16)
    table = torch.zeros(65540, 1, dtype=torch.int32, device=backend.device)
    ends = [*range(20), *range(65520, 65540)]
    out = fmhagen.mla_decode(q, cache, table, table[:, 0] + 5)[ends]
    keys = cache[:, :5].expand(len(ends), -1, -1, -1)
    assert_right(out, q[ends], keys, keys[..., :512])
