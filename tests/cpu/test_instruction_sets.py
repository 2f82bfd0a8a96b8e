"""Each vector path that this machine can run, held to the correctness rule."""

import random
from itertools import combinations, islice

import pytest
import torch

import fmhagen
from fmhagen.runtime import router
from tests.cpu.machine import EMULATE_BF16, EMULATED_ISAS, ISAS
from tests.kernels import coverage, sampling
from tests.kernels.backends import CPU, on
from tests.kernels.memory import Memory, bits

CASES_PER_API = 6
pytestmark = on(CPU)
on_each_isa = pytest.mark.parametrize("isa", ISAS, indirect=True)
in_16_bits = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


@pytest.fixture
def isa(request, backend, monkeypatch):
    monkeypatch.setenv("FMHAGEN_CPU_ISA", request.param)
    return request.param


def failures(config, api, seed, dtypes):
    rng = random.Random(f"{api} {seed}")
    stream = iter(lambda: coverage.DRAW[api](rng, CPU, sampling.HOST), "never ends")
    wanted = (case for case in stream if case and case.dtype in dtypes)
    cases = islice(wanted, config.getoption("cases") or CASES_PER_API)
    return {case: faults for case in cases if (faults := case.faults(Memory("cpu")))}


def fingerprint(dtype):
    """Each path sums in an order of its own, which shows in the last bits of the LSE."""
    generator = torch.Generator().manual_seed(0)
    q, k, v = torch.randn(3, 1, 64, 8, 64, generator=generator).to(dtype)
    calls = [fmhagen.attention(rows, k, v, return_lse=True)[1] for rows in (q, q[:, :4])]
    return torch.cat(calls, dim=-1)


@pytest.mark.parametrize("api", coverage.DRAW)
@pytest.mark.parametrize("isa", ISAS[:-1], indirect=True)
def test_lesser_paths_meet_the_rule(request, isa, api):
    """tests/kernels covers the best one."""
    assert failures(request.config, api, isa, CPU.dtypes) == {}


@pytest.mark.parametrize("isa", ["avx512_bf16"], indirect=True)
def test_the_emulated_bf16_path_meets_the_rule(request, build_module, monkeypatch, isa):
    """Without AVX-512 that path is only compiled, and the best one that can run takes the calls."""
    apis = ["fwd", "bwd", "fwd_splitkv"]
    selection = ["--api", ",".join(apis), "--where", "dtype == 'bf16'"]
    with router.only(router.open_module(build_module("bf16", *selection, CXXFLAGS=EMULATE_BF16))):
        for api in apis:
            assert failures(request.config, api, isa, ["bf16"]) == {}
        paired = fingerprint(torch.bfloat16)
        monkeypatch.setenv("FMHAGEN_CPU_ISA", "avx512")
        assert torch.equal(paired, fingerprint(torch.bfloat16)) == (isa not in EMULATED_ISAS)


def test_the_variable_selects_a_path_and_the_default_is_the_best(backend, monkeypatch):
    results = {}
    for isa in *ISAS, "", "AVX512_BF16":
        monkeypatch.setenv("FMHAGEN_CPU_ISA", isa)
        results[isa] = fingerprint(torch.bfloat16)
    assert not any(torch.equal(results[a], results[b]) for a, b in combinations(ISAS, 2))
    assert all(torch.equal(results[name], results[ISAS[-1]]) for name in ("", "AVX512_BF16"))


@pytest.mark.parametrize("isa", ["sse9"], indirect=True)
def test_an_unknown_instruction_set_is_refused(isa):
    with pytest.raises(ValueError, match="FMHAGEN_CPU_ISA must be portable, avx2"):
        fingerprint(torch.float32)


@on_each_isa
@pytest.mark.parametrize("length", [1, 2, 9, 65])
def test_decoding_an_infinite_last_value_gives_infinity(isa, length):
    """The BF16 path takes tokens in pairs, and dims 32 at a time and then 16."""
    k, v = torch.zeros(2, 1, length, 1, 48, dtype=torch.bfloat16)
    v[:, -1] = torch.inf
    assert fmhagen.attention_kvcache(k[:, :1], k, v, length).isposinf().all()


@on_each_isa
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("heads_kv", [1, 4], ids=["read_in_order", "read_in_streams"])
def test_decoding_keeps_each_key_with_its_own_mask_and_value(isa, dtype, heads_kv):
    """Whole blocks of wide tokens are read out of order. Each sequence here sees one key."""
    length, dim = 200, 64
    generator = torch.Generator().manual_seed(0)
    q, k, v = torch.randn(3, length, heads_kv, dim, generator=generator).to(dtype)
    one_key = torch.eye(length, dtype=torch.bool).view(length, 1, 1, length)
    keys, values = (x.expand(length, -1, -1, -1) for x in (k, v))
    out, lse = fmhagen.attention(q[:, None], keys, values, bias=one_key, scale=1, return_lse=True)
    assert torch.equal(out[:, 0], v)
    torch.testing.assert_close(lse[..., 0], (q.float() * k.float()).sum(-1))


def every_value(dtype):
    return torch.arange(-(2**15), 2**15).short().view(dtype)


def rotated(table, dtype):
    """What a cache of `dtype` holds after keys of 1 are rotated by cosines from this table."""
    cos = table.view(-1, 128)
    cache = torch.zeros(1, len(cos), 1, 256, dtype=dtype)
    keys = cache.clone()
    keys[..., :128] = 1
    rotary = {"rotary_cos": cos, "rotary_sin": torch.zeros_like(cos), "rotary_interleaved": False}
    fmhagen.attention_kvcache(keys[:, :1], cache, cache.clone(), 0, k=keys, v=keys, **rotary)
    return cache[..., :128].flatten()


def assert_same_bits(actual, expected):
    assert torch.equal(actual.isnan(), expected.isnan())
    assert torch.equal(bits(actual)[~actual.isnan()], bits(expected)[~actual.isnan()])


@on_each_isa
@in_16_bits
def test_every_16_bit_value_is_read_and_written_unchanged(isa, dtype):
    assert_same_bits(rotated(every_value(dtype), dtype), every_value(dtype))


@on_each_isa
@in_16_bits
def test_results_round_to_the_nearest_and_ties_to_even(isa, dtype):
    values = every_value(dtype).double()
    steps = values.diff(append=values[-1:])
    # Past the largest value, rounding goes on as if there were a next one.
    halfway = (values + torch.where(steps.isinf(), steps.roll(1), steps) / 2).float()
    table = torch.cat([halfway, halfway.nextafter(halfway * 0), halfway.nextafter(halfway * 2)])
    assert_same_bits(rotated(table, dtype), table.to(dtype))
