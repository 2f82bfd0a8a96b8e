"""Sparse MLA through FlashMLA's interface: each query attends to 2,048 keys of its own."""

from collections.abc import Iterator
from functools import partial
from types import ModuleType

import torch

from benchmarks import peers
from benchmarks.common import OURS, Call, Case, back_to_back_seconds
from benchmarks.real.size import Size
from benchmarks.serving import LATENT_DIM, LATENT_DIM_V
from fmhagen.compat import flash_mla

TOP_K, PAGE_SIZE = 2048, 64
_PREFILL_QUERIES = 4096
_DECODE_HEADS, _DECODE_QUERIES, _DECODE_KEYS = 128, 2, 32768
_SCALES = 4  # one for each 128 latent channels


def _indices(size: Size, rows: int, keys: int) -> torch.Tensor:
    """Distinct keys for each row."""
    return torch.rand(rows, keys, device=size.device).topk(size.of(TOP_K)).indices.int()


def prefill(library: ModuleType, size: Size, heads: int, keys: int) -> Call:
    if not hasattr(library, "flash_mla_sparse_fwd"):
        raise NotImplementedError("there is no flash_mla_sparse_fwd")
    torch.manual_seed(0)
    queries, keys = size.of(_PREFILL_QUERIES), size.of(keys)
    q, kv = size.random(queries, heads, LATENT_DIM), size.random(keys, 1, LATENT_DIM)
    indices = _indices(size, queries, keys)[:, None]
    return partial(library.flash_mla_sparse_fwd, q, kv, indices, LATENT_DIM**-0.5)


def decode(library: ModuleType, size: Size, batch: int) -> Call:
    """A token has 656 bytes: e4m3 latent channels, their fp32 scales and bf16 rotary channels."""
    torch.manual_seed(0)
    batch, keys = size.of(batch), size.of(_DECODE_KEYS)
    parts = (
        size.random(keys, LATENT_DIM_V, dtype=torch.float8_e4m3fn),
        torch.ones(keys, _SCALES, device=size.device),
        size.random(keys, LATENT_DIM - LATENT_DIM_V),
    )
    tokens = torch.cat([each.view(torch.uint8) for each in parts], dim=1).repeat(batch, 1)
    cache = tokens.view(-1, PAGE_SIZE, 1, tokens.size(1)).view(torch.float8_e4m3fn)
    indices = _indices(size, batch * _DECODE_QUERIES, keys).view(batch, _DECODE_QUERIES, -1)
    indices += size.ints(range(batch)).view(-1, 1, 1) * keys
    q = size.random(batch, _DECODE_QUERIES, _DECODE_HEADS, LATENT_DIM)
    return partial(
        library.flash_mla_with_kvcache, q, cache, None, None, LATENT_DIM_V,
        *library.get_mla_metadata(), is_fp8_kvcache=True, indices=indices,
    )  # fmt: skip


def cases(size: Size) -> Iterator[Case]:
    libraries = {OURS: flash_mla, peers.FLASH_MLA: peers.library(peers.FLASH_MLA)}
    for heads, keys in (128, 8192), (128, 65536), (64, 32768):
        calls = {
            name: partial(prefill, each, size, heads, keys) for name, each in libraries.items()
        }
        flops = 2 * _PREFILL_QUERIES * heads * TOP_K * (LATENT_DIM + LATENT_DIM_V)
        yield Case(f"sparse/prefill-h{heads}-s{keys}", "TFLOP/s", flops, calls)
    for batch in 2, 64, 128:
        calls = {name: partial(decode, each, size, batch) for name, each in libraries.items()}
        yield Case(f"sparse/decode-b{batch}", "us", 0, calls, timer=back_to_back_seconds)
