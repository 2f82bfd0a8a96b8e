"""What building costs: a full Hopper module, a build with nothing to do, and a first call.

Every measurement starts from a cache of its own, which is empty.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path

from benchmarks.common import OURS, Call, Case, Figure, Suite
from fmhagen.build_support.cache import Cache
from fmhagen.build_support.compilers import Compilers
from fmhagen.build_support.errors import BuildError

_MEGABYTE = 2**20
_FMHAGEN = (sys.executable, "-m", "fmhagen")
# Packing and causal masks are run-time arguments, so these instances cover both.
_HOPPER = ("--targets", "sm90", "--api", "fwd,bwd,fwd_splitkv", "--optdim", "64,128,256")
_BF16 = ("--where", "dtype == 'bf16' and family not in ['cuda_fp8', 'sm90_fp8', 'sm90_fp8_cache']")
# Softcap, bias, ALiBi and dropout, which the build of FlashAttention-3 that we compare with lacks.
_FEATURES = ("_softcap", "_all", "_additive", "_extras")
_FIRST_CALLS = """
import json, sys, time, torch

device, dtype = sys.argv[1], getattr(torch, sys.argv[2])
q = torch.randn(2, 2048 if device == "cuda" else 128, 8, 128, device=device, dtype=dtype)
(q.requires_grad_() * 2).sum().backward()  # torch's own start-up is not ours
start = time.perf_counter()
import fmhagen
out = fmhagen.attention(q, q, q, causal=True)
out.sum().item()
middle = time.perf_counter()
out.sum().backward()
q.grad.sum().item()
print(json.dumps({"forward": middle - start, "backward": time.perf_counter() - middle}))
"""
# Prints the seconds of a process's first function, and of its second.
_NEW_FUNCTION = """
import sys, time, torch, fmhagen
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

library, device, dtype = sys.argv[1], sys.argv[2], getattr(torch, sys.argv[3])
q, flex = torch.randn(2, 2048, 8, 128, device=device, dtype=dtype), torch.compile(flex_attention)
ids = torch.arange(2048, device=device) // 300
for mask in (lambda b, h, i, j: ids[i] == ids[j], lambda b, h, i, j: (j <= i) | (j < 300)):
    start = time.perf_counter()
    if library == "flex":
        blocks = create_block_mask(mask, None, None, 2048, 2048, device)
        flex(*[q.transpose(1, 2).clone() for _ in "qkv"], block_mask=blocks).sum().item()
    else:
        fmhagen.attention(q, q, q, mask_mod=mask).sum().item()
    print(time.perf_counter() - start)
"""


def _case(name: str, unit: str, measure: Callable[[], float]) -> Case:
    """Calling it only hands over `measure`, so that the runner's warm-up builds nothing."""
    return Figure(name, unit, 1, {OURS: lambda: lambda: measure})


def _take(call: Call) -> float:
    return call()()


def _run(*command: str, folder: str) -> str:
    environment = {k: v for k, v in os.environ.items() if not k.startswith("FMHAGEN_")}
    environment["FMHAGEN_CACHE"] = str(Path(folder, "cache"))
    environment["TORCHINDUCTOR_CACHE_DIR"] = environment["TRITON_CACHE_DIR"] = folder
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return done.stdout


@cache
def _hopper_build() -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:

        def build() -> float:
            start = time.perf_counter()
            _run(*_FMHAGEN, "build", *_HOPPER, *_BF16, "-o", folder, folder=folder)
            return time.perf_counter() - start

        wall, *repeats = (build() for _ in range(6))
        report = json.loads(_run(*_FMHAGEN, "report", folder, "--json", folder=folder))
    (module,) = report["modules"]
    forward = [row for row in module["sources"] if row["name"].startswith("fwd_sm90_")]
    plain = [row for row in module["sources"] if not row["name"].endswith(_FEATURES)]
    return {
        "instances": module["instances"],
        "summed compile time": module["total"]["seconds"],
        "summed compile time, plain": sum(row["seconds"] for row in plain),
        "summed CPU time": module["total"]["cpu_seconds"],
        "wall time": wall,
        "largest job": module["total"]["peak_memory"] / _MEGABYTE,
        "module size": module["size"] / _MEGABYTE,
        "slowest forward instance": max(row["seconds"] for row in forward),
        "second build": sorted(repeats)[len(repeats) // 2] * 1e3,
    }


def _hopper_cases() -> Iterator[Case]:
    try:
        _ = Compilers(Cache.from_environment()).nvcc
    except BuildError as error:
        print(f"build-sm90 is left out: {error}", file=sys.stderr)
        return
    units = {
        "instances": "",
        "summed compile time": "s",
        "summed compile time, plain": "s",
        "summed CPU time": "s",
        "wall time": "s",
        "largest job": "MB",
        "module size": "MB",
        "slowest forward instance": "s",
        "second build": "ms",
    }
    for name, unit in units.items():
        yield _case(name, unit, lambda name=name: _hopper_build()[name])


@cache
def _first_calls(device: str, dtype: str) -> dict[str, float]:
    """Seconds of a process's first forward call, `import fmhagen` included, and first backward."""
    with tempfile.TemporaryDirectory() as folder:
        command = (sys.executable, "-c", _FIRST_CALLS, device, dtype)
        return {
            f"{name}, {state} cache": seconds
            for state in ("cold", "warm")
            for name, seconds in json.loads(_run(*command, folder=folder)).items()
        }


def _first_call_cases(device: str, dtype: str) -> Iterator[Case]:
    for state in ("cold", "warm"):
        for name in (f"forward, {state} cache", f"backward, {state} cache"):
            yield _case(name, "s", lambda name=name: _first_calls(device, dtype)[name])
    for number, name in enumerate(("first", "second")):
        libraries = {
            library: partial(_handing_over, _function_seconds, number, library, device, dtype)
            for library in (OURS, "flex")
        }
        yield Figure(f"forward, {name} mask function", "s", 1, libraries)


def _handing_over(measure: Callable[..., float], *arguments: object) -> Call:
    return lambda: partial(measure, *arguments)


def _function_seconds(number: int, *arguments: str) -> float:
    return float(_new_functions(*arguments).split()[number])


@cache
def _new_functions(*arguments: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        return _run(sys.executable, "-c", _NEW_FUNCTION, *arguments, folder=folder)


SUITES = [
    Suite("build-sm90", "cpu", _take, _hopper_cases),
    Suite("first-cpu", "cpu", _take, partial(_first_call_cases, "cpu", "float32")),
    Suite("first-cuda", "cuda", _take, partial(_first_call_cases, "cuda", "bfloat16")),
]
