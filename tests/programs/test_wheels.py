"""Kernel wheels and shims, installed by pip where no compiler can be found."""

import os
import sys
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from click.testing import CliRunner
from packaging.tags import sys_tags
from packaging.utils import parse_wheel_filename

from fmhagen.build_support.wheels.platform_tag import linux_tag
from fmhagen.cli import main
from tests.build.project import run

FMHAGEN = (sys.executable, "-m", "fmhagen")
SELECTION = ("--targets", "cpu", "--api", "fwd,bwd", "--where", "dtype == 'fp32'")
PROGRAM = """
import importlib.metadata, pathlib, torch
import flash_attn, flash_attn_interface, flash_mla
from flash_attn.bert_padding import unpad_input
from flash_attn.layers.rotary import RotaryEmbedding

qkv = torch.randn(2, 9, 3, 2, 16, requires_grad=True)
rows, _, offsets, longest, _ = unpad_input(RotaryEmbedding(16)(qkv), torch.ones(2, 9))
out = flash_attn.flash_attn_varlen_qkvpacked_func(rows, offsets, longest, causal=True)
out.sum().backward()
torch.testing.assert_close(
    out.view(2, 9, 2, 16), flash_attn_interface.flash_attn_qkvpacked_func(qkv, causal=True)
)
try:
    from flash_attn.ops.triton.layer_norm import RMSNorm
except ImportError as error:
    print(error)
try:
    flash_attn.flash_attn_qkvpacked_func(qkv.half())
except RuntimeError as error:
    print(error)
owners = importlib.metadata.packages_distributions()
print(flash_attn.__version__, owners["flash_attn"], owners["flash_attn_interface"])
maps = pathlib.Path("/proc/self/maps").read_text().splitlines()
print("loaded:", sorted({line.split("/")[-1] for line in maps if "libfmhagen" in line}))
"""


def wheel(folder, *flags):
    return run(*FMHAGEN, "wheel", *flags, "-o", folder).stdout.strip()


def with_no_compiler(folder, *selection):
    """Installs a kernel wheel and the shims, and returns the environment that has only them."""
    kernels = wheel(folder, *selection)
    names = "flash_attn", "flash_attn_interface", "flash_mla"
    shims = run(*FMHAGEN, "shim", *names, "-o", folder).stdout.splitlines()
    site = folder / "site"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, kernels, *shims)
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    return {"PATH": "", "CXX": "", "PYTHONPATH": path, "FMHAGEN_CACHE": folder / "empty"}


@pytest.mark.gpu
def test_transformers_trains_and_generates_through_the_shims(tmp_path):
    selection = "--targets", "native", "--optdim", "64", "--where", "dtype == 'bf16'"
    bare = with_no_compiler(tmp_path, *selection)
    output = run(sys.executable, Path(__file__).with_name("flash_llama.py"), env=bare).stdout
    print(output)
    assert output.count("passed") == 2


def test_an_unedited_program_runs_with_no_compiler(tmp_path, need_tool):
    need_tool("nvcc")
    both = "dtype == 'fp32' or (dtype == 'fp16' and target == 'sm80' and hdim == 32)"
    bare = with_no_compiler(tmp_path, "--targets", "cpu,sm80", "--api", "fwd,bwd", "--where", both)
    output = run(sys.executable, "-c", PROGRAM, env=bare).stdout
    assert "flash_attn.ops.triton.layer_norm is not attention" in output
    assert "fwd_cpu_fp16 could not be built" in output and "libfmhagen_cpu.so, built for" in output
    assert "2.8.3+fmhagen." in output and "['flash_attn'] ['flash_attn_3']" in output
    assert "loaded: ['libfmhagen_cpu.so']" in output


def test_shards_make_the_same_wheel_and_its_tag_fits_this_machine(tmp_path):
    first = wheel(tmp_path / "first", *SELECTION)
    assert wheel(tmp_path / "second", *SELECTION, "--shard", "1/2") == ""
    second = wheel(tmp_path / "second", *SELECTION)
    with open(first, "rb") as one, open(second, "rb") as other:
        assert one.read() == other.read()
    [tag] = parse_wheel_filename(os.path.basename(first))[3]
    assert tag in set(sys_tags()) and tag.platform.startswith("manylinux_2_")
    with zipfile.ZipFile(first) as archive:
        assert "fmhagen_wheels/fmhagen_kernels/wheel.json" in archive.namelist()


@pytest.mark.parametrize("name", ["fmhagen", "../up", "a b", "x\nName: y"])
def test_a_bad_name_is_refused_before_anything_is_written(name, tmp_path):
    done = run(*FMHAGEN, "wheel", *SELECTION, "--name", name, "-o", tmp_path / "dist", status=2)
    assert "--name" in done.stderr and not (tmp_path / "dist").exists()


@pytest.mark.parametrize("command", [("wheel", *SELECTION), ("shim", "flash_attn")])
def test_a_copy_that_is_not_installed_says_so_before_anything_is_written(
    command, tmp_path, monkeypatch
):
    installed_version = metadata.version
    monkeypatch.setattr(
        metadata, "version", lambda name: installed_version(name.replace("fmhagen", "absent"))
    )
    done = CliRunner().invoke(main, [*command, "-o", str(tmp_path / "dist")])
    assert done.exit_code == 2 and "not installed" in done.output
    assert not (tmp_path / "dist").exists()


@pytest.mark.parametrize(
    ("library", "version", "expected"),
    [
        ("libc.so.6", "GLIBC_2.2.5", ("manylinux_2_17_x86_64", [])),
        ("libc.so.6", "GLIBC_2.34", ("manylinux_2_34_x86_64", [])),
        ("libstdc++.so.6", "GLIBCXX_3.4.30", ("manylinux_2_35_x86_64", [])),
        ("libstdc++.so.6", "GLIBCXX_3.4.99", ("linux_x86_64", ["GLIBCXX_3.4.99"])),
        ("libamdhip64.so.6", "hip_4.2", ("linux_x86_64", ["libamdhip64.so.6"])),
    ],
)
def test_the_tag_follows_from_what_the_libraries_need(library, version, expected):
    readelf = (
        "  Machine:  Advanced Micro Devices X86-64\n"
        f" 0x1 (NEEDED)  Shared library: [{library}]\n  0x10: Name: {version}  Flags: none\n"
    )
    assert linux_tag(readelf) == expected
