"""The sets of kernels that tests run on, and which instance of each serves a call."""

from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from unittest import mock

import pytest
import torch

from fmhagen.build_support.hardware import cuda_targets
from fmhagen.codegen import Selection, make_plan
from fmhagen.codegen.pruning.reach import unreachable_instances
from fmhagen.runtime import router


@dataclass(frozen=True)
class Backend:
    name: str
    options: tuple[str, ...] = ()
    emulated_arch: int = 0  # if given, tests/emulator stands in for such a GPU

    @property
    def kind(self):
        """Of the kernels."""
        return "cpu" if self.name == "cpu" else "cuda"

    @property
    def device(self):
        """Of the tensors."""
        return "cpu" if self.emulated_arch else self.kind

    @property
    def dtypes(self):
        if self.name == "cpu":
            return "fp32", "bf16", "fp16"
        return ("fp16",) if self.target == "sm75" else ("bf16", "fp16")

    @property
    def widest_dim(self):
        return 256 if self.target == "sm75" else 512

    @property
    def arch(self):
        if self.device == "cpu":
            return self.emulated_arch
        if self.name == "sm90" or not torch.cuda.is_available():
            return 90
        major, minor = torch.cuda.get_device_capability()
        return major * 10 + minor

    @property
    def multiprocessors(self):
        """Without a GPU, a few more than the emulator has."""
        on_gpu = self.device == "cuda"
        return torch.cuda.get_device_properties().multi_processor_count if on_gpu else 8

    @property
    def target(self):
        return _target(self.arch)

    @property
    def plan(self):
        return _plan(self.target, self.options)

    def param(self, *values, label="", marks=()):
        """A pytest parameter that `-k on_NAME` selects."""
        marks = [*marks, pytest.mark.gpu] if self.device == "cuda" else [*marks]
        marks += [pytest.mark.emulated] if self.emulated_arch else []
        return pytest.param(self, *values, marks=marks, id=f"on_{self.name}{label}")

    def on_demand(self):
        return router.on_demand(dict.fromkeys(self.options, True))

    @cache  # noqa: B019 (there are few back ends, and they live as long as the session)
    def own_instances(self, api):
        """Those that serve `api`, less the portable ones on which sm90 falls back."""
        fallbacks = PORTABLE.own_instances(api) if self in (SM90, EMULATED_SM90) else []
        borrowed = {each.name for each in fallbacks}
        return [
            each
            for each in self.plan.instances
            if each.api == api
            and each.family.serves is not None
            and each.targets[0].name == self.target
            and each.name not in borrowed
        ]

    @cached_property
    def general_instances(self):
        """The names of those that tests which name no instance may call."""
        unreachable, _ = unreachable_instances(self.plan)
        return [
            each.name
            for each in self.plan.instances
            if each.targets[0].name == self.target
            and (self is CPU or each.variables.get("dtype") == "bf16")
            and each not in unreachable
        ]


CPU = Backend("cpu")
SM90 = Backend("sm90")
PORTABLE = Backend("portable", ("force_fallback",))
SMALL_TILES = Backend("small_tiles", ("force_fallback", "small_tiles"))
GPU_BACKENDS = (SM90, PORTABLE, SMALL_TILES)
EMULATED_SM90 = Backend("emulated_sm90", emulated_arch=90)
EMULATED_BACKENDS = (
    EMULATED_SM90,
    Backend("emulated_sm86", emulated_arch=86),
    Backend("emulated_sm75", emulated_arch=75),
)
BACKENDS = (CPU, *GPU_BACKENDS, EMULATED_SM90)


def on(*backends):
    """Run a test with each back end's module loaded. On a GPU that holds only bf16 instances."""
    return pytest.mark.parametrize("backend", [each.param() for each in backends], indirect=True)


@cache
def _target(arch):
    return cuda_targets(arch)[0] if arch else "cpu"


@cache
def _plan(target, options):
    return make_plan(
        Selection(targets=tuple({"cpu", target}), options=tuple((o, "true") for o in options))
    )


@contextmanager
def served():
    """Collect the names of the instances that run."""
    names = []

    def recorded(kind):
        def record(each, *args, call=kind.__call__):
            names.append(call(each, *args))
            return names[-1]

        return mock.patch.object(kind, "__call__", record)

    with recorded(router.Api), recorded(router.Repeat):
        yield names
