"""Makes a traced call again, on random data, to check or time whichever module is loaded.

A trace has sizes and features but no data. So all sequences are as long as the longest, a cache is
full, a mask is causal, and a sliding window covers a quarter of the keys.
"""

import json
import math
import statistics
import time
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from fmhagen.codegen import Call
from fmhagen.ops import allocation, c_args, inference, training
from fmhagen.ops.arguments import Backward, Training
from fmhagen.ops.fp8_forward import fwd_fp8
from fmhagen.verify import accuracy, reference
from fmhagen.verify.samples import DTYPES, Results, poisoned

_TRAINING = ("fwd", "bwd")
_SOFTCAP = 30.0
_DROPOUT = 0.1
_SEED = 1234
_WINDOWS_PER_SEQUENCE = 4
_MOST_CACHE_ELEMENTS = 2**29  # a trace has a cache's capacity, of which servers fill a small part
_BURST_SECONDS = 0.02
_FEWEST_CALLS, _MOST_CALLS = 3, 100
_FLUSH_BYTES = 256 * 2**20  # more than any L2 cache

Run = Callable[[], Results]


class Workload:
    def __init__(self, api: str, call: Call) -> None:
        torch.manual_seed(0)
        self.api, self.call, self.device = api, call, _device(call)
        self.batch, self.heads, self.seqlen_q = call["batch"], call["heads"], call["seqlen_q"]
        heads_kv, self.seqlen_k = self.heads // call["group"], call["seqlen_k"]
        if api not in _TRAINING:
            longest = _MOST_CACHE_ELEMENTS // (self.batch * heads_kv * call["hdim"])
            page = call["page_size"] or 1
            self.seqlen_k = math.ceil(min(self.seqlen_k, longest) / page) * page
        q = self._rows(self.seqlen_q, self.heads, call["hdim"])
        k = self._rows(self.seqlen_k, heads_kv, call["hdim"])
        latent, dim_v = api == "mla_decode", call["hdim_v"]
        v = k[..., :dim_v] if latent else self._rows(self.seqlen_k, heads_kv, dim_v)
        self.inputs = {"q": q, "k": k, "v": v}  # those that may have a gradient
        self.in_fp8 = "" if call.get("fp8", "none") == "none" else call["fp8"]  # "kv" or "qkv"
        for name in self.in_fp8:
            self.inputs[name].copy_(self._stored(name))  # the reference takes them in 16 bits
        self.options = self._options()
        if call.get("sinks"):
            self.inputs["sinks"] = torch.randn(self.heads, device=self.device)
        if call.get("dbias"):
            self.inputs["bias"] = self.options.pop("bias")
        self.upstream = {}
        if api == "bwd":
            self.upstream["out"] = self._rows(self.seqlen_q, self.heads, dim_v)

    def expected(self) -> tuple[Results, Results]:
        fp8_products = "q" in self.in_fp8
        plain = partial(reference.attention, seed=_SEED, fp8_products=fp8_products, **self.options)
        return accuracy.expect(plain, self.inputs, self.upstream)

    def prepared(self, forward: Results | None = None) -> Run:
        """A backward pass needs `forward`'s out and LSE to be right, but not to be timed."""
        if self.api not in _TRAINING:
            return self._over_cache()
        given: dict[str, Any] = self.options | self.inputs | self._offsets()
        given["window_left"], given["window_right"] = given.pop("window")
        given |= {name: self._packed(self._stored(name)) for name in "qkv"}
        if self.call["dropout"]:
            given["seed"] = torch.tensor([_SEED], device=self.device)
        x = Training(deterministic=bool(self.call.get("deterministic")), **given)
        if self.api == "fwd":
            fwd = partial(fwd_fp8, None, None, None) if self.in_fp8 else training.fwd
            return lambda: dict(zip(("out", "lse"), fwd(*x), strict=True))
        dout = self.upstream["out"]
        forward = forward or {
            "out": torch.zeros_like(dout),
            "lse": torch.full((self.batch, self.heads, self.seqlen_q), math.log(self.seqlen_k)),
        }
        out, lse = forward["out"].to(dout), forward["lse"].to(self.device, torch.float32)
        lse = lse.transpose(0, 1).flatten(1) if self.call["varlen"] else lse
        saved = Backward(self._packed(dout), None, self._packed(out), lse, self.call["dbias"])
        names = ("dq", "dk", "dv", "dbias", "dsinks")
        return lambda: dict(zip(names, training.gradients(saved, x), strict=False))

    def unpacked(self, name: str, result: Tensor) -> Tensor:
        if not self.call["varlen"] or name in ("dbias", "dsinks"):
            return result
        if name == "lse":
            return torch.unflatten(result, 1, (self.batch, -1)).transpose(0, 1)
        return torch.unflatten(result, 0, (self.batch, -1))

    def _rows(self, length: int, heads: int, dim: int) -> Tensor:
        dtype = DTYPES[self.call["dtype"]]
        return torch.randn(self.batch, length, heads, dim, dtype=dtype, device=self.device)

    def _stored(self, name: str) -> Tensor:
        return self.inputs[name].to(allocation.E4M3) if name in self.in_fp8 else self.inputs[name]

    def _packed(self, rows: Tensor) -> Tensor:
        return rows.flatten(0, 1) if self.call["varlen"] else rows

    def _options(self) -> dict[str, Any]:
        call = self.call
        left = self.seqlen_k // _WINDOWS_PER_SEQUENCE if call.get("local") else -1
        options: dict[str, Any] = {"window": (left, 0 if call["masked"] else -1)}
        if call.get("softcap"):
            options["softcap"] = _SOFTCAP
        if call.get("alibi"):
            options["alibi_slopes"] = torch.rand(self.heads, device=self.device) / 4
        if call.get("dropout"):
            options["dropout_p"] = _DROPOUT
        if (kind := call.get("bias", "none")) != "none":
            bias = torch.randn(self.seqlen_q, self.seqlen_k, device=self.device)
            kinds = {"mask": bias > -1, "fp32": bias, "same": bias.to(self.inputs["q"].dtype)}
            options["bias"] = kinds[kind]
        return options

    def _offsets(self) -> dict[str, Any]:
        if not self.call["varlen"]:
            return {}
        steps = torch.arange(self.batch + 1, dtype=torch.int32, device=self.device)
        offsets = {"cu_seqlens_q": steps * self.seqlen_q, "max_seqlen_q": self.seqlen_q}
        if self.api in _TRAINING:
            offsets |= {"cu_seqlens_k": steps * self.seqlen_k, "max_seqlen_k": self.seqlen_k}
        return offsets

    def _over_cache(self) -> Run:
        q, k, v = map(self._stored, "qkv")
        lengths = torch.full((self.batch,), self.seqlen_k, dtype=torch.int32, device=self.device)
        given: dict[str, Any] = {"cache_seqlens": lengths, **self._offsets()}
        if page := self.call["page_size"]:
            k, v = (cache.unflatten(1, (-1, page)).flatten(0, 1) for cache in (k, v))
            table = torch.arange(len(k), dtype=torch.int32, device=self.device)
            given["block_table"] = table.view(self.batch, -1)
        if self.api == "mla_decode":
            run = partial(inference.attend_latent, self._packed(q), k, causal=self.call["masked"])
        else:
            given |= {"sinks": self.inputs.get("sinks"), **self.options}
            run = partial(inference.attend_cache, self._packed(q), k, v)
        return lambda: dict(zip(("out", "lse"), run(**given), strict=True))


def fault(api: str, call: Call) -> str:
    """How the call's result breaks the accuracy rule; empty if it does not."""
    workload, exact, plain = _with_reference(api, json.dumps(call))
    with allocation.allocating_with(partial(poisoned, workload.device)):
        results = workload.prepared(exact)()
    actual = {name: workload.unpacked(name, x) for name, x in results.items() if name in exact}
    factor = accuracy.OUTPUT_FACTOR if api in _TRAINING else accuracy.CACHE_FACTOR
    verdicts = accuracy.judge_all(actual, exact, plain, factor)
    return next((str(verdict) for verdict in verdicts if not verdict.ok), "")


def seconds(api: str, call: Call) -> float:
    """The median over a short burst of calls."""
    workload = Workload(api, call)
    run = workload.prepared()
    burst = _gpu_burst if workload.device.type == "cuda" else _cpu_burst
    first = min(burst(run, 2))
    count = min(max(int(_BURST_SECONDS / first), _FEWEST_CALLS), _MOST_CALLS)
    return statistics.median(burst(run, count))


@cache
def _with_reference(api: str, call: str) -> tuple[Workload, Results, Results]:
    workload = Workload(api, json.loads(call))
    return workload, *workload.expected()


def _device(call: Call) -> torch.device:
    """Makes the first GPU of the call's kind current."""
    if call["device"] == "cpu":
        return torch.device("cpu")
    for index in range(torch.cuda.device_count()):
        if c_args.arch(index) == call["arch"]:
            torch.cuda.set_device(index)
            return torch.device("cuda", index)
    raise RuntimeError(f"torch {torch.__version__} does not see this GPU; is it a CPU build?")


def _cpu_burst(run: Run, count: int) -> list[float]:
    times = []
    for _ in range(count):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return times


def _gpu_burst(run: Run, count: int) -> list[float]:
    """Flushing L2 before each call also keeps the GPU's queue full, which hides the host's time."""
    flushed = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device="cuda")
    new_event: Callable[[], Any] = partial(torch.cuda.Event, enable_timing=True)
    events = [(new_event(), new_event()) for _ in range(count)]
    for start, end in events:
        flushed.zero_()
        start.record()
        run()
        end.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) / 1e3 for start, end in events]
