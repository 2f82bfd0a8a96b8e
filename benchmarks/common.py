"""What a benchmark is, and how its contenders are timed.

A module in this package adds benchmarks by defining `SUITES`, a list of `Suite`.
"""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

import torch

OURS = "fmhagen"
ERROR_UNIT = "ppm"

Call = Callable[[], object]
Timer = Callable[[Call], float]  # seconds that one call takes

ROUNDS = 3
_BURST_MS = 25
_WARM_UP_MS = 5
_GRAPH_MS = 3  # triton replays the graph ten times
_REST_SECONDS = 0.05
_CPU_CALLS = 5
_HOST_CALLS = 200  # few enough that the GPU's launch queue never fills
RATES = {"TFLOP/s": 1e12, "GFLOP/s": 1e9, "GB/s": 1e9}  # in any other unit, less is better
_MULTIPLES = {"us": 1e6, "ms": 1e3, ERROR_UNIT: 1e6}


def rest() -> None:
    """Without a rest, the power that one contender drew would lower the next one's clock."""
    time.sleep(_REST_SECONDS)


def gpu_seconds(call: Call) -> float:
    """The mean over a short burst, with L2 flushed before each call."""
    from triton.testing import do_bench

    rest()
    return float(do_bench(call, warmup=_WARM_UP_MS, rep=_BURST_MS)) / 1e3


def graph_seconds(call: Call) -> float:
    """As `gpu_seconds`, but replayed from a CUDA graph, which leaves out the host's time."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        call()  # a library may set itself up on its first call on a stream
    with torch.cuda.graph(graph, stream=stream):
        call()
    return gpu_seconds(graph.replay)


def back_to_back_seconds(call: Call) -> float:
    """From a CUDA graph of many calls, as in a step of decoding. L2 is not flushed."""
    from triton.testing import do_bench_cudagraph

    rest()
    return float(do_bench_cudagraph(call, rep=_GRAPH_MS)) / 1e3


def _wall_seconds(call: Call, count: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - start) / count


def cpu_seconds(call: Call) -> float:
    return statistics.median(_wall_seconds(call) for _ in range(_CPU_CALLS))


def host_seconds(call: Call) -> float:
    """How long Python takes to queue a GPU call."""
    bursts = []
    for _ in range(_CPU_CALLS):
        torch.cuda.synchronize()
        bursts.append(_wall_seconds(call, _HOST_CALLS))
    return statistics.median(bursts)


@dataclass(frozen=True)
class Case:
    """One shape. Each contender makes its inputs and returns the call to time.

    `OURS` comes first, and then the peer that it is compared with, unless the suite takes the best.
    """

    name: str
    unit: str  # one of RATES, "us" or "ms" for a plain time, or ERROR_UNIT
    work: float  # FLOPs or bytes of one call
    contenders: Mapping[str, Callable[[], Call]]
    timer: Timer | None = None  # in place of the suite's

    def figure(self, seconds: float) -> float:
        if self.unit in RATES:
            return self.work / seconds / RATES[self.unit]
        return seconds * _MULTIPLES[self.unit]

    def alone(self) -> "Case":
        """Our call with no peer, to compare with our own time under other conditions."""
        return replace(self, name=f"{self.name}-alone", contenders={OURS: self.contenders[OURS]})


class Figure(Case):
    """A case whose measurement is already in its unit."""

    def figure(self, seconds: float) -> float:
        return seconds


@dataclass(frozen=True)
class Suite:
    name: str
    device: str  # "cpu" or "cuda"
    timer: Timer
    cases: Callable[[], Iterable[Case]]
    options: Mapping[str, object] = field(default_factory=dict)  # -D options of our kernels
    against_best: bool = False  # compare each case with its best peer
