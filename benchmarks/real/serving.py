"""An inference engine's steps: prompts and decodes over shuffled pages."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from benchmarks import peers
from benchmarks.common import OURS, Call, Case, back_to_back_seconds
from benchmarks.real.held import held_seconds
from benchmarks.real.size import Size, lognormal_lengths
from benchmarks.serving import shuffled_pages
from fmhagen.ops.inference import attend_cache

HEADS, HEADS_KV, DIM, PAGE_SIZE = 32, 8, 128, 16


@dataclass(frozen=True)
class Step:
    queries: tuple[int, ...]
    keys: tuple[int, ...]  # the queries' own included
    dtype: torch.dtype = torch.bfloat16

    def inputs(self, size: Size) -> tuple[list[Tensor], Tensor, Tensor, dict[str, object]]:
        """q and the caches, the lengths, the block table and, if q is packed, how."""
        torch.manual_seed(0)
        queries = [size.of(each) for each in self.queries]
        lengths = size.ints([size.of(each) for each in self.keys])
        table, pages = shuffled_pages(lengths, PAGE_SIZE)
        caches = [size.random(pages, PAGE_SIZE, HEADS_KV, DIM, dtype=self.dtype) for _ in "kv"]
        q = size.random(sum(queries), HEADS, DIM, dtype=self.dtype)
        if len(set(queries)) == 1:
            return [q.unflatten(0, (len(queries), -1)), *caches], lengths, table, {}
        packing = {
            "cu_seqlens_q": size.ints([0, *accumulate(queries)]),
            "max_seqlen_q": max(queries),
        }
        return [q, *caches], lengths, table, packing


def ours(step: Step, size: Size) -> Call:
    qkv, lengths, table, packing = step.inputs(size)
    return partial(attend_cache, *qkv, lengths, block_table=table, causal=True, **packing)


def fa3(step: Step, size: Size) -> Call:
    qkv, lengths, table, packing = step.inputs(size)
    attend = peers.library(peers.FA3).flash_attn_with_kvcache
    return partial(attend, *qkv, cache_seqlens=lengths, page_table=table, causal=True, **packing)


# A running batch, with a median of about 1,600 keys and a longest sequence of about 17,000.
_RUNNING = lognormal_lengths(82, 205248, 0.95)
_DECODE = Step((1,) * len(_RUNNING), _RUNNING)
_CHUNK = Step((2048,), (32768,))
_PROMPTS = (1200, 41, 517, 96, 300, 777, 150, 1015)
_PREFIXES = (0, 8000, 2000, 512, 4096, 0, 6000, 1024)
STEPS = {
    "prompt": Step((8192,), (8192,)),
    "chunk": _CHUNK,
    "prefixes": Step(_PROMPTS, tuple(map(sum, zip(_PROMPTS, _PREFIXES, strict=True)))),
    "mixed": Step((2048, *_DECODE.queries), (6144, *_RUNNING)),
    "decode": _DECODE,
    "decode-five": Step((5,) * len(_RUNNING), _RUNNING),
    "decode-one": Step((1,), (2048,)),
    "decode-e4m3": replace(_DECODE, dtype=torch.float8_e4m3fn),
    "chunk-e4m3": replace(_CHUNK, dtype=torch.float8_e4m3fn),
}


def cases(size: Size) -> Iterator[Case]:
    """torch's back ends take no pages of this size, so FlashAttention-3 is the only peer."""

    def case(name: str, step: Step) -> Case:
        calls = {OURS: partial(ours, step, size), peers.FA3: partial(fa3, step, size)}
        return Case(name, "us", 0, calls)

    for name, step in STEPS.items():
        timer = back_to_back_seconds if name.startswith("decode") else None
        yield replace(case(f"serving/{name}", step), timer=timer)
    held = case("held/decode", Step((1,) * 64, (4096,) * 64))
    yield replace(held, timer=held_seconds)
    yield held.alone()
