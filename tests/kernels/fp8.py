"""FP8 tensors for the random cases, and the cases of `attention` in FP8.

Descales are powers of two here, so that real values are exact in every dtype and the usual accuracy
rule applies. tests/ops/test_fp8.py has other descales.
"""

from dataclasses import dataclass
from itertools import accumulate

import torch

from fmhagen.ops import entry
from fmhagen.ops.allocation import E4M3
from fmhagen.verify import reference
from tests.kernels import sampling
from tests.kernels.backends import served
from tests.kernels.sampling import DTYPES, Case, chance


def draw_tensors(rng, dtype):
    """Which tensors are FP8. With q, the output is bf16."""
    return "qkv" if dtype == "bf16" and chance(rng, 0.5) else "kv"


def yardstick(names):
    """The reference's option for a call that these instances served."""
    return {"fp8_products": any("prompt" in name and name.endswith("e4m3") for name in names)}


def descales(case, batch, memory):
    """Keywords for each FP8 tensor, in each of the shapes that broadcast."""
    shapes = (batch, case.heads_kv), (case.heads_kv,), (batch, 1), ()
    names = "" if case.fp8 == "none" else case.fp8
    return {
        f"{name}_descale": torch.randint(-2, 2, shapes[(case.seed + n) % 4])
        .exp2()
        .to(memory.device)
        for n, name in enumerate(names)
    }


def real(rows, descale, sequence, dtype):
    """The real values of one sequence's (length, heads, dim)."""
    if descale is None:
        return rows.to(dtype)
    by_sequence = torch.atleast_2d(descale)
    own = by_sequence[sequence % len(by_sequence)]
    return (rows.double() * own.repeat_interleave(rows.size(1) // len(own))[:, None]).to(dtype)


@dataclass(frozen=True, repr=False, kw_only=True)
class Forward(Case):
    lengths_q: tuple[int, ...]  # all equal unless packed, as are the next
    lengths_k: tuple[int, ...]
    packed: bool = False

    def calls(self, backend):
        sizes = {"seqlen_q": max(self.lengths_q), "seqlen_k": max(self.lengths_k)}
        facts = {"batch": len(self.lengths_q), "varlen": self.packed, "bias": "none", **sizes}
        return {"fwd": self.common_facts(backend) | facts}

    def _expect(self, inputs, scales, options, dtype):
        q, k, v = (
            [
                real(rows, scales.get(f"{name}_descale"), sequence, dtype)
                for sequence, rows in enumerate(x.flatten(0, -3).split(lengths))
            ]
            for name, x, lengths in zip(
                "qkv", inputs, (self.lengths_q, *[self.lengths_k] * 2), strict=True
            )
        )
        bounds, pairs = [0, *accumulate(self.lengths_q)], list(zip(k, v, strict=True))
        out, lse = reference.ragged_attention(torch.cat(q), bounds, pairs, **options)
        return sampling.shaped_like(inputs[0], out, lse)

    def faults(self, memory):
        torch.manual_seed(self.seed)
        batch, dtype = len(self.lengths_q), DTYPES[self.dtype]
        rows_q, rows_k = (
            (sum(lengths),) if self.packed else (batch, lengths[0])
            for lengths in (self.lengths_q, self.lengths_k)
        )
        inputs = [
            memory.randn(*shape, dtype=E4M3 if name in self.fp8 else dtype, layout=layout)
            for name, layout, shape in zip("qkv", self.layouts, [
                (*rows_q, self.heads, self.hdim),
                (*rows_k, self.heads_kv, self.hdim),
                (*rows_k, self.heads_kv, self.hdim_v),
            ], strict=True)
        ]  # fmt: skip
        scales, options = descales(self, batch, memory), self.score_options(batch, memory)
        packing = {}
        for side, lengths in (("q", self.lengths_q), ("k", self.lengths_k)) * self.packed:
            packing[f"cu_seqlens_{side}"] = memory.ints([0, *accumulate(lengths)])
            packing[f"max_seqlen_{side}"] = max(lengths)
        with memory.serving_operators(), served() as names:
            results = [entry.attend(*inputs, **scales, **packing, **options) for _ in range(2)]
        options |= yardstick(names)
        first, second = ({"out": out, "lse": lse} for out, lse in results)
        exact, plain = (self._expect(inputs, scales, options, x) for x in (torch.float64, dtype))
        return (
            sampling.rule_faults(first, exact, plain)
            + sampling.repeat_faults(first, second, second)
            + memory.damage()
        )


def draw_forward(rng, backend, size):
    batch, packed = sampling.draw_batch(rng, size), chance(rng, 0.4)
    longest = [sampling.draw_length(rng, size.longest) for _ in "qk"]
    lengths_q, lengths_k = (
        (*(rng.randint(0, most) if packed else most for _ in range(batch - 1)), most)
        for most in longest
    )
    common = sampling.draw_common(rng, backend, longest[1], (1, 1, 2, 4, 5), chance(rng, 0.35))
    tensors = draw_tensors(rng, common["dtype"])
    case = Forward(**common, fp8=tensors, lengths_q=lengths_q, lengths_k=lengths_k, packed=packed)
    rows = batch * case.heads
    return (
        case
        if size.admits(rows * longest[0] * longest[1], rows * sum(longest) * case.hdim)
        else None
    )
