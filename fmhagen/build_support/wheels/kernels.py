"""Builds a selection as one module for each target, and packs the modules into a wheel.

A process then opens only the module of the device that it uses.
"""

from __future__ import annotations

import json
import re
import tempfile
from dataclasses import replace
from pathlib import Path

from fmhagen.build_support.description import RECORD_SUFFIX
from fmhagen.build_support.errors import SettingError
from fmhagen.build_support.hardware import attention_library
from fmhagen.build_support.output import build_into
from fmhagen.build_support.wheels import layout
from fmhagen.build_support.wheels.archive import Distribution, escaped, own_version, write_wheel
from fmhagen.build_support.wheels.platform_tag import platform_tag
from fmhagen.build_support.workspace import Execution
from fmhagen.codegen import Plan, make_plan

_DISTRIBUTION_NAME = re.compile(r"[a-z]([\w.-]{0,98}[a-z0-9])?", re.ASCII | re.IGNORECASE)
# A target's rule is tried on each of these, so that the runtime needs no catalog to find a module.
_COMPUTE_CAPABILITIES = range(50, 300)


def check_name(name: str) -> None:
    if not _DISTRIBUTION_NAME.fullmatch(name):
        raise SettingError(f"--name {name!r} cannot name a package; try one like my-kernels")
    if escaped(name) == "fmhagen":
        raise SettingError("--name fmhagen would make pip replace fmhagen itself")


def compile_shard(plan: Plan, part: tuple[int, int], execution: Execution) -> None:
    """Compile a part of each module into the cache."""
    with tempfile.TemporaryDirectory(prefix="fmhagen-") as scratch:
        for own in _plans_by_target(plan):
            build_into(own, Path(scratch), _module_name(own), execution, part)


def build_wheel(plan: Plan, name: str, folder: Path, execution: Execution) -> tuple[Path, float]:
    """Returns the wheel, and the summed seconds of the compiles that made its objects."""
    plans, root = _plans_by_target(plan), f"{layout.NAMESPACE}/{escaped(name)}"
    # These two can fail, and so come before the compiles.
    version = own_version()
    folder.mkdir(parents=True, exist_ok=True)
    files, modules, libraries, seconds = {}, [], [], 0.0
    with tempfile.TemporaryDirectory(prefix="fmhagen-") as scratch:
        for own in plans:
            module = _module_name(own)
            built = Path(scratch, own.targets[0].name)
            library = build_into(own, built, module, execution).library
            assert library is not None
            libraries.append(library)
            record = json.loads((built / f"{module}{RECORD_SUFFIX}").read_bytes())
            seconds += sum(source["seconds"] for source in record["sources"])
            # Without its measurements, which would make every wheel differ.
            marker = json.dumps({**record, "sources": []}).encode()
            files[f"{root}/{built.name}/{module}{RECORD_SUFFIX}"] = marker
            for path in (library, *built.glob("include/*")):
                files[f"{root}/{path.relative_to(scratch).as_posix()}"] = path.read_bytes()
            modules.append({"file": f"{built.name}/{library.name}", "devices": _devices(own)})
        platform, needs = platform_tag(libraries)
    if needs:
        execution.progress(f"note: not a manylinux wheel, since it needs {', '.join(needs)}")
    # Catalogs list targets from the oldest, and a GPU prefers the newest that runs on it.
    manifest = {"format": layout.FORMAT, "modules": modules[::-1]}
    files[f"{root}/{layout.MANIFEST}"] = json.dumps(manifest).encode()
    summary = f"Kernels built by fmhagen for {', '.join(own.targets[0].name for own in plans)}"
    return write_wheel(Distribution(name, version, summary, platform), files, folder), seconds


def _plans_by_target(plan: Plan) -> list[Plan]:
    selections = (replace(plan.selection, targets=(target.name,)) for target in plan.targets)
    plans = (make_plan(selection, may_be_empty=True) for selection in selections)
    return [own for own in plans if own.instances]


def _module_name(plan: Plan) -> str:
    return "fmhagen_" + re.sub(r"\W", "_", plan.targets[0].name)


def _devices(plan: Plan) -> list[str]:
    """The devices whose attention calls go to the module. Another library's module gets none."""
    if plan.library.name != attention_library().name:
        return []
    rules = plan.narrowed([]).rules(next(iter(plan.library.apis)))
    return [
        layout.device_name(arch)
        for arch in (0, *_COMPUTE_CAPABILITIES)
        if rules.targets_for(rules.holding({"device": "cuda" if arch else "cpu", "arch": arch}))
    ]
