"""Sample calls of each API, for `fmhagen build --check`."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from fmhagen.ops import allocation, block_states, c_args, inference, training, training_mods
from fmhagen.ops.arguments import Backward, Mods, Training
from fmhagen.ops.fp8_forward import fwd_fp8
from fmhagen.ops.sparse_layouts import new_fp8_cache, write_fp8_cache
from fmhagen.ops.validation import LATENT_DIMS
from fmhagen.verify import accuracy, reference
from fmhagen.verify.accuracy import Verdict

DTYPES = {name: dtype for dtype, name in c_args.DTYPE_NAMES.items()}

_TRAINING = ("fwd", "bwd")
_LATENT = ("mla_decode", "mla_sparse")
_FLAGS = ("causal", "softcap", "alibi", "sinks", "deterministic", "fp8", "fp8_products")
_POISON = 0xFF  # in every byte, this is NaN in each floating dtype
_BACKWARD_COST = 2.5  # in forward passes
_USUAL_DIM = 128
_JUDGED_CALLS = 2  # the second is a replay, and meets whatever state the first left behind
# Enough to keep the device busy. Only the last sequence is compared with the reference.
_BATCH = {"cpu": 2, "cuda": 16}
_TRAINING_LENGTHS = {"cpu": (500,), "cuda": (1000, 2000, 49)}
_CACHE_LENGTH = 4000
# The last has rows enough for a prompt's instance not to hand it to the split-KV kernel.
_CACHE_QUERIES = (1, 8, 256)
_TOPK = 1000
_PAGE_SIZES = (64, 4)  # each divides _CAPACITY
_CAPACITY = 4096

Results = dict[str, Tensor]


class Trial(NamedTuple):
    call: Callable[[], object]
    verdicts: list[Verdict]
    work: float  # of one call
    unit: str  # "FLOP" or "B"


@dataclass(frozen=True)
class Sample:
    """A call that is causal, or else has no mask."""

    api: str
    device: torch.device
    dtype: str
    hdim: int
    hdim_v: int
    seqlen_q: int
    seqlen_k: int
    heads: int = 8
    heads_kv: int = 2
    causal: bool = True
    softcap: bool = False
    alibi: bool = False
    sinks: bool = False
    deterministic: bool = False
    fp8: bool = False  # of k and v
    fp8_products: bool = False  # q is FP8 too
    page_size: int = 0
    layout: str = "plain"  # of a sparse cache

    def __str__(self) -> str:
        flags = [flag for flag in _FLAGS if getattr(self, flag)]
        sizes = f"{self.batch} x {self.heads} heads, {self.seqlen_q} x {self.seqlen_k}"
        return ", ".join([sizes, f"dim {self.hdim}", *flags])

    @property
    def batch(self) -> int:
        return _BATCH[self.device.type]

    @property
    def facts(self) -> dict[str, Any]:
        """The catalog's `call` fields that are not zero."""
        return vars(self) | {
            "device": self.device.type,
            "arch": c_args.arch(self.device.index) if self.device.type == "cuda" else 0,
            "batch": self.batch,
            "group": self.heads // self.heads_kv,
            "masked": self.causal,
            "bias": "mask" if self.api == "mask_blocks" else "none",
            "fp8": "qkv" if self.fp8_products else "kv" if self.fp8 else "none",
            "paged": self.page_size > 0,
            "seqlen_k": _CAPACITY if self.page_size else self.seqlen_k,
            "seqlen_new": self.seqlen_q,
        }

    def run(self) -> Trial:
        if self.api in _TRAINING:
            return self._train()
        if self.api == "mask_blocks":
            return self._scan()
        if self.api == "mla_sparse":
            return self._sparse()
        return self._append() if self.api == "fwd_appendkv" else self._decode()

    def _rows(self, length: int, heads: int, dim: int) -> Tensor:
        shape = (self.batch, length, heads, dim)
        return torch.randn(shape, dtype=DTYPES[self.dtype], device=self.device)

    def _inputs(self, seqlen_k: int) -> tuple[Tensor, Tensor, Tensor]:
        q = self._rows(self.seqlen_q, self.heads, self.hdim)
        stored = allocation.E4M3 if self.fp8 else q.dtype
        k = self._rows(seqlen_k, self.heads_kv, self.hdim).to(stored)
        if self.api in _LATENT:
            return q, k, k[..., : self.hdim_v]
        v = self._rows(seqlen_k, self.heads_kv, self.hdim_v).to(stored)
        return q.to(stored) if self.fp8_products else q, k, v

    def _options(self) -> dict[str, Any]:
        slopes = torch.rand(self.heads, device=self.device) / 4 if self.alibi else None
        return {"softcap": 30.0 * self.softcap, "alibi_slopes": slopes}

    def _sinks(self) -> dict[str, Tensor]:
        """Logits near a row's LSE, so that they matter. Every other head has none."""
        if not self.sinks:
            return {}
        logits = torch.randn(self.heads, device=self.device) + math.log(self.seqlen_k)
        logits[::2] = -torch.inf
        return {"sinks": logits}

    def _expect(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Results,
        options: dict[str, Any],
        **upstream: Tensor,
    ) -> tuple[Results, Results]:
        """The last sequence's results from plain attention, in fp64 and in its own dtype."""
        options = options | {"causal": self.causal, "fp8_products": self.fp8_products}
        plain, q = partial(reference.attention, **options), q.to(DTYPES[self.dtype])
        k, v = (x[-1:, : self.seqlen_k].to(q.dtype) for x in (k, v))
        inputs = {"q": q[-1:], "k": k, "v": v, **sinks}
        upstream = {name: gradient[-1:] for name, gradient in upstream.items()}
        return accuracy.expect(plain, inputs, upstream)

    def _train(self) -> Trial:
        (q, k, v), sinks, options = self._inputs(self.seqlen_k), self._sinks(), self._options()
        scores = self.batch * self.heads * self.seqlen_q * self.seqlen_k / (2 if self.causal else 1)
        flops = 2 * scores * (self.hdim + self.hdim_v)
        right = 0 if self.causal else -1
        x = Training(q, k, v, right, deterministic=self.deterministic, **options)
        x = x._replace(sinks=sinks.get("sinks"))
        if self.api == "fwd":
            call = partial(fwd_fp8, None, None, None, *x) if self.fp8 else partial(training.fwd, *x)
            verdicts = self._judge(call, ("out", "lse"), self._expect(q, k, v, sinks, options))
            return Trial(call, verdicts, flops, "FLOP")
        dout = self._rows(self.seqlen_q, self.heads, self.hdim_v)
        if self.sinks:
            dout[:-1] = 0  # dsinks sums over the batch, and the reference sees one sequence
        expected = self._expect(q, k, v, sinks, options, out=dout)
        # The module may hold no forward instance, so out and LSE come from the reference. They
        # belong to the last sequence, which therefore fills the batch.
        out, lse = expected[0]["out"].to(q.dtype), expected[0]["lse"].float()
        q, k, v, out, lse = (torch.cat([each[-1:]] * self.batch) for each in (q, k, v, out, lse))
        saved = Backward(dout, None, out, lse, bias_grad=False)
        call = partial(training.gradients, saved, x._replace(q=q, k=k, v=v))
        verdicts = self._judge(call, ("dq", "dk", "dv", "dbias", "dsinks"), expected)
        return Trial(call, verdicts, _BACKWARD_COST * flops, "FLOP")

    def _scan(self) -> Trial:
        """A causal mask, given as a tensor: its diagonal blocks are partial."""
        keeps = torch.ones(
            self.seqlen_q, self.seqlen_k, dtype=torch.bool, device=self.device
        ).tril()
        x = Training(*self._inputs(self.seqlen_k), bias=keeps)
        call = partial(training_mods.mask_blocks, *Mods([], "", "", [], [], None), *x)
        blocks = torch.arange(block_states.blocks(self.seqlen_q), device=self.device)
        wanted = (block_states.PARTIAL + (blocks[:, None] - blocks).sign()).float()[None, None]
        verdicts = [
            accuracy.judge(
                "block_states", call()[0].float(), wanted, wanted, accuracy.OUTPUT_FACTOR
            )
            for _ in range(_JUDGED_CALLS)
        ]
        return Trial(call, verdicts, keeps.nbytes, "B")

    def _paging(self) -> dict[str, Any]:
        pages = torch.arange(self.batch * _CAPACITY // self.page_size, device=self.device).int()
        lengths = pages.new_full((self.batch,), self.seqlen_k)
        return {"block_table": pages.view(self.batch, -1), "cache_seqlens": lengths}

    def _pages(self, cache: Tensor) -> Tensor:
        return cache.view(-1, self.page_size, *cache.shape[2:])

    def _decode(self) -> Trial:
        (q, k, v), sinks, options = self._inputs(_CAPACITY), self._sinks(), self._options()
        k[:, self.seqlen_k :] = v[:, self.seqlen_k :] = torch.nan
        if self.api == "mla_decode":
            call, width = partial(inference.attend_latent, q, self._pages(k)), self.hdim
        else:
            extras: dict[str, Any] = options | sinks
            call = partial(inference.attend_cache, q, self._pages(k), self._pages(v), **extras)
            width = self.hdim + self.hdim_v
        call = partial(call, causal=self.causal, **self._paging())
        expected = self._expect(q, k, v, sinks, options)
        verdicts = self._judge(call, ("out", "lse"), expected, accuracy.CACHE_FACTOR)
        read = self.batch * self.seqlen_k * self.heads_kv * width * k.element_size()
        return Trial(call, verdicts, read, "B")

    def _sparse(self) -> Trial:
        """Each query takes the tokens of its own row of k, in any order, and one that it skips."""
        (q, k, v), sinks = self._inputs(self.seqlen_k), self._sinks()
        rows = torch.arange(self.batch * self.seqlen_k, device=self.device).view(self.batch, -1)
        indices = pad(rows[:, torch.randperm(self.seqlen_k)], (1, 0), value=-1).int()
        cache = k.flatten(0, 1)
        if self.layout != "plain":
            k.copy_(k.to(allocation.E4M3))  # so that the cache holds these values exactly
            cache = new_fp8_cache(self.batch, self.seqlen_k, self.hdim, self.device)
            write_fp8_cache(cache, rows.flatten(), k.flatten(0, 2))
        attend = partial(inference.attend_sparse, q[:, 0], cache, indices)

        def call() -> tuple[Tensor, Tensor]:
            out, lse, _ = attend(sinks=sinks.get("sinks"))
            return out[:, None], lse[..., None]

        expected = self._expect(q, k, v, sinks, {})
        verdicts = self._judge(call, ("out", "lse"), expected, accuracy.CACHE_FACTOR)
        return Trial(call, verdicts, cache.nbytes, "B")

    def _append(self) -> Trial:
        (q, k, v), (_, *caches) = self._inputs(self.seqlen_q), self._inputs(_CAPACITY)
        expected = [cache.clone() for cache in caches]
        for cache, new in zip(expected, (k, v), strict=True):
            cache[:, self.seqlen_k : self.seqlen_k + self.seqlen_q] = new
        # With no queries, no attention kernel runs after the append.
        pages = map(self._pages, caches)
        call = partial(inference.attend_cache, q[:, :0], *pages, k=k, v=v, **self._paging())
        verdicts = []
        for _ in range(_JUDGED_CALLS):
            for cache in caches:
                cache[:, self.seqlen_k : self.seqlen_k + self.seqlen_q] = torch.nan
            call()
            for name, cache, wanted in zip(("k_cache", "v_cache"), caches, expected, strict=True):
                verdicts.append(accuracy.judge(name, cache, wanted, wanted, accuracy.CACHE_FACTOR))
        return Trial(call, verdicts, 2 * (k.nbytes + v.nbytes), "B")

    def _judge(
        self,
        call: Callable[[], tuple[Tensor, ...]],
        names: tuple[str, ...],
        expected: tuple[Results, Results],
        factor: int = accuracy.OUTPUT_FACTOR,
    ) -> list[Verdict]:
        """Call twice, with outputs and workspaces that start as NaN, and judge both results."""
        exact, plain = expected
        verdicts = []
        with allocation.allocating_with(partial(poisoned, self.device)):
            for _ in range(_JUDGED_CALLS):
                results = zip(names, call(), strict=False)
                actual = {n: x if n == "dsinks" else x[-1:] for n, x in results if n in exact}
                verdicts += accuracy.judge_all(actual, exact, plain, factor)
        return verdicts


def poisoned(
    device: torch.device, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
) -> Tensor:
    size = math.prod(shape) * dtype.itemsize
    memory = torch.full((size,), _POISON, dtype=torch.uint8, device=device)
    return memory.view(dtype).as_strided(shape, strides)


def candidates(api: str, variables: dict[str, Any], device: torch.device) -> Iterator[Sample]:
    """Calls that an instance with these variables may serve, in the order in which to try them."""
    hdim = variables.get("hdim", _USUAL_DIM)
    hdim_v = variables.get("hdim_v", hdim)
    if api in _LATENT and "layout" not in variables:
        hdim, hdim_v = LATENT_DIMS
    sample: Callable[..., Sample] = partial(
        Sample, api, device, variables.get("dtype", "bf16"), hdim, hdim_v
    )
    yield from _shapes(api, sample, device)
    if api in ("fwd", "fwd_splitkv", "mla_decode"):
        yield from _shapes(api, partial(sample, fp8=True), device)
    if variables.get("is_fp8"):
        yield from _shapes(api, partial(sample, fp8=True, fp8_products=True), device)
    if "layout" in variables:
        yield from _shapes(api, partial(sample, layout=variables["layout"]), device)


def _shapes(api: str, sample: Callable[..., Sample], device: torch.device) -> Iterator[Sample]:
    # Sinks come first: a call with them also checks the heads that have none.
    off_first, on_first = (False, True), (True, False)
    if api in _TRAINING:
        lengths = _TRAINING_LENGTHS[device.type]
        choices = product(on_first, off_first, off_first, off_first, lengths, on_first)
        for sinks, alibi, softcap, deterministic, length, causal in choices:
            flags = {"alibi": alibi, "softcap": softcap, "deterministic": deterministic}
            yield sample(length, length, causal=causal, sinks=sinks, **flags)
    elif api == "mask_blocks":
        for length in _TRAINING_LENGTHS[device.type]:
            yield sample(length, length, causal=False)
    elif api == "mla_decode":
        for page_size, heads in product(_PAGE_SIZES, (16, 128)):
            yield sample(1, _CACHE_LENGTH, heads=heads, heads_kv=1, page_size=page_size)
    elif api == "mla_sparse":
        for heads in 16, 128:
            yield sample(1, _TOPK, heads=heads, heads_kv=1, causal=False, sinks=True)
    elif api == "fwd_appendkv":
        for page_size in _PAGE_SIZES:
            yield sample(64, _CACHE_LENGTH, page_size=page_size)
    else:
        steps = product(on_first, off_first, _PAGE_SIZES, _CACHE_QUERIES)
        for sinks, softcap, page_size, seqlen_q in steps:
            yield sample(seqlen_q, _CACHE_LENGTH, page_size=page_size, sinks=sinks, softcap=softcap)
