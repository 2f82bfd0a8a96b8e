"""Decoding on a GPU: contiguous and paged caches, uneven batches and MLA."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import fmhagen
from benchmarks import peers
from benchmarks.common import OURS, Call, Case, Suite, gpu_seconds

ELEMENT_BYTES = 2
LATENT_DIM, LATENT_DIM_V = 576, 512


def zipf_lengths(batch: int, mean: int) -> Tensor:
    """Lengths that follow Zipf's law, in random order."""
    shares = 1 / (torch.randperm(batch, generator=torch.Generator().manual_seed(0)) + 1)
    lengths = (shares / shares.sum() * batch * mean).round().int()
    lengths[lengths.argmax()] += batch * mean - lengths.sum()
    return lengths


@dataclass(frozen=True)
class Shape:
    batch: int
    length: int  # the mean, where lengths differ
    heads: int = 32
    heads_kv: int = 8
    dim: int = 128
    queries: int = 1
    dtype: torch.dtype = torch.bfloat16

    @property
    def latent(self) -> bool:
        return self.dim == LATENT_DIM

    @property
    def name(self) -> str:
        name = f"b{self.batch}-s{self.length}-h{self.heads}:{self.heads_kv}-d{self.dim}"
        name += f"-q{self.queries}" if self.queries > 1 else ""
        return name + ("-fp16" if self.dtype is torch.float16 else "")

    def case(self, contenders: dict[str, Callable[["Shape"], Call]]) -> Case:
        """MLA counts q and out among its bytes, and is bound by arithmetic from 64 heads on."""
        calls = {name: partial(make, self) for name, make in contenders.items()}
        keys = self.batch * self.length * self.heads_kv
        if self in PREFILL:
            scores = self.batch * self.heads * self.queries * (self.length - self.queries / 2)
            return Case(self.name, "TFLOP/s", 4 * scores * self.dim, calls)
        if not self.latent:
            return Case(self.name, "GB/s", 2 * keys * self.dim * ELEMENT_BYTES, calls)
        row_width = self.batch * self.queries * self.heads * (LATENT_DIM + LATENT_DIM_V)
        if self.heads >= 64:
            return Case(self.name, "TFLOP/s", 2 * row_width * self.length, calls)
        return Case(self.name, "GB/s", (keys * LATENT_DIM + row_width) * ELEMENT_BYTES, calls)

    def query(self) -> Tensor:
        return self._random(self.batch, self.queries, self.heads)

    def cache(self, pages: int, page_size: int) -> Tensor:
        return self._random(pages, page_size, self.heads_kv)

    def lengths(self, uneven: bool = False) -> Tensor:
        even = torch.full((self.batch,), self.length, dtype=torch.int32)
        return (zipf_lengths(self.batch, self.length) if uneven else even).cuda()

    def _random(self, *sizes: int) -> Tensor:
        return torch.randn(*sizes, self.dim, dtype=self.dtype, device="cuda")


DECODE = [Shape(1, 131072), Shape(16, 8192), Shape(128, 2048)]
# Tuning that helps only the standard shapes shows up here.
IRREGULAR = [
    Shape(1, 4096),
    Shape(37, 3001, 28, 4, dtype=torch.float16),
    Shape(24, 1500, 40, 40),
    Shape(512, 300),
    Shape(48, 5000, 64, 8, 64),
    Shape(9, 7777, 16, 8, 256),
    Shape(20, 6000, 64, 8, queries=4),
]
# Many queries at the end of a cache.
PREFILL = [
    Shape(1, 8192, queries=2048),
    Shape(4, 4096, queries=4096),
    Shape(8, 6000, queries=300),
    Shape(2, 8192, 32, 8, 64, queries=1024),
    Shape(2, 8192, 16, 8, 256, queries=1024),
    Shape(2, 8192, 28, 4, queries=1024),
    Shape(2, 8192, 40, 40, queries=1024),
    Shape(2, 8192, 16, 1, queries=2048),
]


def latent(batch: int, length: int, heads: int, queries: int = 1) -> Shape:
    return Shape(batch, length, heads, 1, LATENT_DIM, queries)


MLA = [latent(128, 8192, 16), latent(128, 8192, 128), latent(128, 8192, 128, queries=2)]
IRREGULAR_MLA = [
    latent(1, 100000, 16),
    latent(75, 3001, 32),
    latent(200, 1111, 64),
    latent(20, 20000, 128),
    latent(50, 5000, 64, queries=3),
]


def shuffled_pages(lengths: Tensor, page_size: int) -> tuple[Tensor, int]:
    """A block table whose pages lie in random order, and the number of pages."""
    counts = (lengths + page_size - 1) // page_size
    pages = int(counts.sum())
    used = torch.arange(int(counts.max()), device=lengths.device) < counts[:, None]
    table = torch.zeros_like(used, dtype=torch.int32)
    table[used] = torch.randperm(pages, dtype=torch.int32, device=lengths.device)
    return table, pages


def contiguous(shape: Shape, peer: str = OURS) -> Call:
    inputs = [shape.query(), *(shape.cache(shape.batch, shape.length) for _ in "kv")]
    if peer == peers.FA3:
        attend = peers.library(peer).flash_attn_with_kvcache
        return partial(attend, *inputs, cache_seqlens=shape.lengths())
    return partial(fmhagen.attention_kvcache, *inputs, shape.lengths())


def paged(shape: Shape, page_size: int, uneven: bool = False, peer: str = OURS) -> Call:
    lengths = shape.lengths(uneven)
    table, pages = shuffled_pages(lengths, page_size)
    q, k_cache = shape.query(), shape.cache(pages, page_size)
    if peer == peers.FLASH_MLA:
        library = peers.library(peer)
        plan = library.get_mla_metadata(lengths, shape.queries * shape.heads, shape.heads_kv)
        inputs = q, k_cache, table, lengths, LATENT_DIM_V, *plan
        return partial(library.flash_mla_with_kvcache, *inputs, causal=True)
    if shape.latent:
        return partial(fmhagen.mla_decode, q, k_cache, table, lengths, causal=True)
    inputs = q, k_cache, shape.cache(pages, page_size)
    if peer == peers.FA3:
        attend = peers.library(peer).flash_attn_with_kvcache
        return partial(attend, *inputs, cache_seqlens=lengths, page_table=table, causal=True)
    return partial(fmhagen.attention_kvcache, *inputs, lengths, block_table=table, causal=True)


def over_fp8_pages(shape: Shape) -> Call:
    lengths = shape.lengths()
    table, pages = shuffled_pages(lengths, 16)
    caches = (shape.cache(pages, 16).to(torch.float8_e4m3fn) for _ in "kv")
    inputs = shape.query(), *caches, lengths
    return partial(fmhagen.attention_kvcache, *inputs, block_table=table, causal=True)


def uncached(shape: Shape) -> Call:
    k, v = (shape.cache(shape.batch, shape.length) for _ in "kv")
    return partial(fmhagen.attention, shape.query(), k, v, causal=True)


def cudnn(shape: Shape) -> Call:
    caches = [shape.cache(shape.batch, shape.length) for _ in "kv"]
    inputs = [x.transpose(1, 2) for x in (shape.query(), *caches)]

    def call() -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return scaled_dot_product_attention(*inputs, enable_gqa=True)

    return call


def _suite(
    name: str,
    shapes: list[Shape],
    contenders: dict[str, Callable[[Shape], Call]],
    **options: bool,
) -> Suite:
    def cases() -> Iterator[Case]:
        return (shape.case(peers.available(contenders)) for shape in shapes)

    return Suite(name, "cuda", gpu_seconds, cases, options)


_pages_of_16 = partial(paged, page_size=16)
_pages_of_64 = partial(paged, page_size=64)
_CONTIGUOUS = {OURS: contiguous, "cudnn": cudnn, peers.FA3: partial(contiguous, peer=peers.FA3)}
_PAGED = {OURS: _pages_of_16, peers.FA3: partial(_pages_of_16, peer=peers.FA3)}
_LATENT = {OURS: _pages_of_64, peers.FLASH_MLA: partial(_pages_of_64, peer=peers.FLASH_MLA)}
SUITES = [
    _suite("decode", DECODE, _CONTIGUOUS),
    _suite("decode_irregular", IRREGULAR, _CONTIGUOUS),
    _suite("decode_paged", DECODE, {OURS: _pages_of_16, "contiguous": contiguous} | _PAGED),
    _suite(
        "decode_uneven",
        [*DECODE[1:], *MLA[:2]],
        {OURS: partial(_pages_of_64, uneven=True), "even": _pages_of_64},
    ),
    _suite("prefill", PREFILL, {OURS: _pages_of_16, "attention": uncached} | _PAGED),
    *(
        _suite(
            f"pages_of_{size}",
            [PREFILL[0], PREFILL[2], DECODE[1], IRREGULAR[1]],
            {OURS: partial(paged, page_size=size), "pages_of_16": _pages_of_16},
        )
        for size in (1, 64, 256)
    ),
    _suite("prefill_fp8_cache", PREFILL, {OURS: over_fp8_pages, "bf16_cache": _pages_of_16}),
    _suite("decode_fp8_cache", DECODE, {OURS: over_fp8_pages, "bf16_cache": _pages_of_16}),
    _suite("mla", MLA, _LATENT),
    _suite("mla_irregular", IRREGULAR_MLA, _LATENT),
    _suite("mla_paged", MLA, {OURS: _pages_of_16, "pages_of_64": _pages_of_64}),
    _suite("mla_portable", MLA[:2], {OURS: _pages_of_64}, force_fallback=True),
]
