"""How kernels are launched, seen through a stand-in for the CUDA runtime. It needs no GPU."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import fmhagen

RECORDER = Path(__file__).with_name("launch_recorder.cu")
KERNELS = Path(fmhagen.__file__).with_name("kernels")


@pytest.fixture(scope="module")
def events(tmp_path_factory, need_tool):
    nvcc, folder = need_tool("nvcc", "the CUDA toolkit"), tmp_path_factory.mktemp("launch")
    selection = ["--targets", "sm80,sm90", "--api", "fwd_appendkv", "--where", "dtype == 'bf16'"]
    subprocess.run([sys.executable, "-m", "fmhagen", *selection, "-o", folder], check=True)
    # Unoptimised, as in a debug build, so that the linker gets to merge inline functions.
    command = [nvcc, "-std=c++17", f"-I{KERNELS}", f"-I{folder}"]
    for arch in 80, 90:
        source = f"fwd_appendkv_sm{arch}_bf16.cu"
        flags = [f"-arch=compute_{arch}", "-c", source, "-o", f"{arch}.o"]
        subprocess.run([*command, *flags], cwd=folder, check=True)
    wraps = [
        f"-Xlinker=--wrap={name}" for name in re.findall(r"__wrap_(\w+)", RECORDER.read_text())
    ]
    subprocess.run([*command, *wraps, RECORDER, "80.o", "90.o"], cwd=folder, check=True)

    def run(has_context):
        output = subprocess.check_output([folder / "a.out", str(int(has_context))], text=True)
        return [line.split() for line in output.splitlines()]

    return run


def launches(events):
    return [event[1:] for event in events if event[0] == "launch"]


def test_a_kernel_starts_early_only_if_its_code_waits_for_the_previous_one(events):
    assert [order for _, order in launches(events(True))] == ["in_order", "early"]


def test_each_target_of_a_module_launches_its_own_kernel(events):
    assert len({kernel for kernel, _ in launches(events(True))}) == 2


def test_the_callers_context_stays_current(events):
    assert ["set_device"] not in events(True)
    assert ["set_device"] in events(False)


@pytest.mark.parametrize(("knows_context", "expected"), [(True, "01"), (False, "0011")])
def test_shared_memory_is_reserved_once_in_each_context(events, knows_context, expected):
    assert "".join(event[1] for event in events(knows_context) if event[0] == "reserve") == expected
