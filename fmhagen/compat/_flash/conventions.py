"""How flash-attn and its relatives spell options and results."""

import torch
from torch import Tensor


def window(window_size: tuple[int, int] | list[int] | None) -> tuple[int, int]:
    """Any negative side is unbounded."""
    left, right = (-1, -1) if window_size is None else window_size
    return max(left, -1), max(right, -1)


def flash_lse(lse: Tensor) -> Tensor:
    """flash-attn 2's LSE has no gradient, and is +inf for a query that sees no key."""
    return lse.detach().nan_to_num(nan=torch.nan, posinf=torch.inf, neginf=torch.inf)


def unpack(name: str, packed: Tensor, *leading: str) -> tuple[Tensor, ...]:
    """Split into one tensor for each letter of `name`."""
    if packed.ndim != len(leading) + 3 or packed.shape[-3] != len(name):
        raise ValueError(
            f"{name} must be ({', '.join(leading)}, {len(name)}, heads, dim), "
            f"got shape {tuple(packed.shape)}"
        )
    return packed.unbind(-3)


def unpack_qkv(qkv: Tensor, num_heads_q: int | None) -> tuple[Tensor, ...]:
    """Split (batch, seq, 3, heads, dim), or (batch, seq, q's, k's and v's heads, dim)."""
    if qkv.ndim != 4:
        return unpack("qkv", qkv, "batch", "seq")
    rest = qkv.size(2) - (num_heads_q or 0)
    if not num_heads_q or rest <= 0 or rest % 2:
        raise ValueError(
            f"qkv's {qkv.size(2)} heads must be num_heads_q, which is {num_heads_q}, "
            "and then as many for k as for v"
        )
    return qkv.split_with_sizes([num_heads_q, rest // 2, rest // 2], dim=2)


def cache_lengths(
    cache_seqlens: Tensor | int | None, k_cache: Tensor, table: Tensor | None, new_k: Tensor | None
) -> Tensor | int:
    """Without `cache_seqlens` the cache is full."""
    if cache_seqlens is not None:
        return cache_seqlens
    if new_k is not None:
        raise ValueError("cache_seqlens must say where k and v are to be written")
    return k_cache.size(1) * (1 if table is None else table.size(-1))


def refuse(why: str, **arguments: object) -> None:
    """Raise for the first of these arguments that is given."""
    for name, value in arguments.items():
        if value is not None and value is not False:
            raise NotImplementedError(f"{name} is not supported: {why}")


def descales(
    q: Tensor,
    k: Tensor,
    q_descale: Tensor | None,
    k_descale: Tensor | None,
    v_descale: Tensor | None,
) -> dict[str, Tensor | None]:
    """As keywords. FlashAttention-3 does not read the descale of a 16-bit tensor."""
    of_query = {"q_descale": q_descale} if q.element_size() == 1 else {}
    return of_query | (
        {"k_descale": k_descale, "v_descale": v_descale} if k.element_size() == 1 else {}
    )


def without_unused_rows(
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    seqused_q: Tensor | None,
    seqused_k: Tensor | None,
    leftpad_k: Tensor | None = None,
) -> tuple[Tensor, Tensor, int]:
    """Offsets that hide the unused rows, and how many sequences each one has become.

    The unused keys become sequences without queries, and the unused queries one without keys. So
    neither is read, and their results and gradients are 0.
    """
    if seqused_q is seqused_k is leftpad_k is None:
        return cu_seqlens_q, cu_seqlens_k, 1
    q_start, q_end, k_start, k_end = _bounds(cu_seqlens_q) + _bounds(cu_seqlens_k)
    q_used = _place("seqused_q", seqused_q, q_start, q_end, q_end)
    k_used = _place("seqused_k", seqused_k, k_start, k_end, k_end)
    k_first = _place("leftpad_k", leftpad_k, k_start, k_used, k_start)
    # In turn: the left padding, the sequence itself, its unused queries and its unused keys.
    q_starts = torch.stack([q_start, q_start, q_used, q_end], dim=1)
    k_starts = torch.stack([k_start, k_first, k_used, k_used], dim=1)
    return (
        torch.cat([q_starts.flatten(), cu_seqlens_q[-1:]]),
        torch.cat([k_starts.flatten(), cu_seqlens_k[-1:]]),
        q_starts.size(1),
    )


def for_each_part(values: Tensor | None, parts: int) -> Tensor | None:
    """Values that broadcast to (batch, heads), for the sequences of `without_unused_rows`."""
    if values is None or parts == 1 or values.ndim != 2:
        return values
    return values.repeat_interleave(parts, dim=0)


def _bounds(offsets: Tensor) -> tuple[Tensor, Tensor]:
    return offsets[:-1], offsets[1:]


def _place(name: str, count: Tensor | None, start: Tensor, end: Tensor, default: Tensor) -> Tensor:
    if count is None:
        return default
    if count.shape != start.shape:
        raise ValueError(f"{name} must have shape {tuple(start.shape)}, got {tuple(count.shape)}")
    return (start + count.to(start)).clamp(start, end)
