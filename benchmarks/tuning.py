"""How close `fmhagen tune` comes to our own tiles, when it starts from poor ones.

It runs on a copy of the package whose tables are spoilt, with traces of the calls that are timed.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from unittest import mock

import torch

import fmhagen
from benchmarks.common import OURS, Call, Case, Suite, gpu_seconds
from benchmarks.real.size import FULL
from fmhagen.runtime import router

# A file of templates/cuda/, one of its rows, and what takes that row's place.
_POOR_ROWS = (
    ("sm90.yaml", "[64, 64, 4, 64, 8, 0]", "[64, 64, 2, 64, 2, 0]"),
    ("sm90.yaml", "[128, 128, 3, 64, 4, 0]", "[128, 128, 2, 64, 2, 0]"),
    ("sm90.yaml", "[128, 128, fused, 64, 3, 2,", "[128, 128, fused, 64, 2, 2,"),
    ("serving.yaml", "[128, 1, 4, 1, 64, 3]", "[128, 1, 1, 2, 16, 2]"),
)


def _forward(dim: int) -> Call:
    q, k, v = (FULL.random(4, 4096, 2048 // dim, dim) for _ in "qkv")
    return partial(fmhagen.attention, q, k, v, causal=True)


def _step() -> Call:
    q, k, v = (FULL.random(4, 4096, 16, 128).requires_grad_() for _ in "qkv")
    return lambda: torch.autograd.grad(fmhagen.attention(q, k, v), (q, k, v), q)


def _decode() -> Call:
    q, k, v = FULL.random(16, 1, 32, 128), *(FULL.random(16, 8192, 8, 128) for _ in "kv")
    return partial(fmhagen.attention_kvcache, q, k, v, FULL.ints([8192] * 16))


_CALLS = {
    "fwd-d64": partial(_forward, 64),
    "fwd-d128": partial(_forward, 128),
    "step-d128": _step,
    "decode": _decode,
}


def _fmhagen(folder: Path, *arguments: str) -> None:
    """Python finds the copy in `folder` first."""
    subprocess.run([sys.executable, "-m", "fmhagen", *arguments], cwd=folder, check=True)


@cache
def _folder() -> tempfile.TemporaryDirectory[str]:
    """Holds the modules `tuned` and `poor`."""
    kept = tempfile.TemporaryDirectory()
    folder = Path(kept.name)
    package = Path(shutil.copytree(Path(fmhagen.__file__).parent, folder / "fmhagen"))
    for name, row, poor in _POOR_ROWS:
        table = package / "templates" / "cuda" / name
        assert row in table.read_text(), row
        table.write_text(table.read_text().replace(row, poor))
    with mock.patch.dict(os.environ, FMHAGEN_TRACE=str(folder / "calls.jsonl")), router.fresh():
        for make in _CALLS.values():
            make()()
    start = time.perf_counter()
    _fmhagen(folder, "tune", "--trace", "calls.jsonl", "-o", "tuned.yaml")
    print(f"tune took {time.perf_counter() - start:.0f} s")
    _fmhagen(folder, "prune", "--trace", "calls.jsonl", "-o", "poor.yaml")
    for name in "tuned", "poor":
        _fmhagen(folder, "build", "--receipt", f"{name}.yaml", "-o", name)
    return kept


def _in_module(name: str, make: Callable[[], Call]) -> Call:
    return partial(_timed_in, router.open_module(Path(_folder().name, name)), make())


def _timed_in(module: router.Module, call: Call) -> float:
    with router.only(module):
        return gpu_seconds(call)


def _cases() -> Iterator[Case]:
    for name, make in _CALLS.items():
        contenders = {
            OURS: partial(_in_module, "tuned", make),
            "our-tiles": lambda make=make: partial(gpu_seconds, make()),
            "poor-tiles": partial(_in_module, "poor", make),
        }
        yield Case(name, "us", 0, contenders)


SUITES = [Suite("tune", "cuda", lambda timed: timed(), _cases)]
