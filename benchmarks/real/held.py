"""Times a call while a sleeping kernel on another stream holds 16 multiprocessors."""

import ctypes
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import torch

from benchmarks.common import Call, rest
from fmhagen.build_support.cache import Cache
from fmhagen.build_support.compilers import Compilers

MULTIPROCESSORS = 16
_CALLS = 8
_FLUSH_BYTES = 256 * 2**20


@cache
def holder(arch: int) -> ctypes.CDLL:
    nvcc = Compilers(Cache.from_environment()).nvcc
    flags = [f"-arch=sm_{arch}", "-shared", "-Xcompiler=-fPIC", f"-L{nvcc.root}/lib"]
    source = Path(__file__).with_name("hold.cu")
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/hold.so"
        subprocess.run([*nvcc.program, *flags, str(source), "-o", library], check=True)
        return ctypes.CDLL(library)


def held_seconds(call: Call) -> float:
    """As `gpu_seconds`, whose `do_bench` would wait for the whole device and so for the sleeper."""
    major, minor = torch.cuda.get_device_capability()
    hold = holder(10 * major + minor).hold
    flush = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device="cuda")
    flags = torch.zeros(MULTIPROCESSORS + 1, dtype=torch.int32).pin_memory()
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(_CALLS)]
    # Loading a kernel or growing the allocator can wait for the whole device, so do both now.
    flush.zero_()
    call()
    torch.cuda.synchronize()
    rest()
    side = torch.cuda.Stream()
    address, stream = ctypes.c_void_p(flags.data_ptr()), ctypes.c_void_p(side.cuda_stream)
    if error := hold(address, MULTIPROCESSORS, stream):
        raise RuntimeError(f"the sleeping kernel did not start: CUDA error {error}")
    try:
        while not side.query() and not flags[:-1].all():
            pass
        call()  # not timed: on an idle GPU its time would include the host's
        for start, end in events:
            flush.zero_()
            start.record()
            call()
            end.record()
        end.synchronize()
        if side.query():
            raise TimeoutError("the calls did not finish while the multiprocessors were held")
    finally:
        flags[-1] = 1
        side.synchronize()
    return sum(start.elapsed_time(end) for start, end in events) / _CALLS / 1e3
