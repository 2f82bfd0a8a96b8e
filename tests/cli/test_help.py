"""`--help`, `--version` and shell completion."""

import os
import shlex
import subprocess
import sysconfig
from importlib import metadata

import click
import pytest
from click.shell_completion import ShellComplete
from click.testing import CliRunner

from fmhagen.cli import COMMANDS, main

SHOWN = [name for name in COMMANDS if not main.get_command(click.Context(main), name).hidden]


@pytest.mark.parametrize("command", ["", *SHOWN])
def test_help_has_examples(command):
    result = CliRunner().invoke(main, [*command.split(), "--help"])
    assert result.exit_code == 0
    assert f"fmhagen {command}" in result.output.partition("Example")[2]


def test_a_misspelt_command_gets_the_choices():
    result = CliRunner().invoke(main, ["biuld"])
    assert result.exit_code == 2
    assert "build" in result.output


def test_the_version_is_the_installed_one_or_a_clear_error(monkeypatch):
    installed_version = metadata.version
    result = CliRunner().invoke(main, ["--version"])
    assert result.output == f"fmhagen, version {installed_version('fmhagen')}\n"
    monkeypatch.setattr(metadata, "version", lambda name: installed_version("absent"))
    result = CliRunner().invoke(main, ["--version"])
    assert result.exit_code == 2 and "not installed" in result.output


def completions(line):
    *words, typed = shlex.split(line + "@")
    completer = ShellComplete(main, {}, "fmhagen", "_FMHAGEN_COMPLETE")
    return completer.get_completions(words, typed.removesuffix("@"))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("c", ["cmake_dir"]),
        ("build --sh", ["--shard"]),
        ("--targets gfx", ["gfx90a", "gfx942", "gfx950"]),
        ("build --targets cpu,sm12", ["cpu,sm120", "cpu,sm121"]),
        ("--api b", ["batch_prefill", "bwd"]),
        ("build --api ml", ["mla_decode", "mla_sparse"]),
        ("prune --targets sm90 -D force", ["force_fallback"]),
        ("--receipt pyt", ["pytorch"]),
        ("--passes ", ["pytorch"]),
        ("--mask g", ["generic"]),
        ("--targets nowhere --api ", []),
        ("--config missing.yaml --targets ", []),
    ],
)
def test_completion(line, expected):
    assert sorted(item.value for item in completions(line)) == expected


def test_completion_follows_the_catalog_on_the_line_and_then_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    CliRunner().invoke(main, ["init", "."])
    assert [item.value for item in completions("build --config instances.yaml -r s")] == ["small"]
    assert [item.type for item in completions("build --config instances.yaml -r us")] == ["file"]


def test_completion_in_bash(monkeypatch):
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
    script = """
        eval "$(_FMHAGEN_COMPLETE=bash_source fmhagen)"
        COMP_WORDS=(fmhagen build --targets sm9) COMP_CWORD=3
        _fmhagen_completion fmhagen
        echo "${COMPREPLY[@]}"
    """
    assert subprocess.check_output(["bash", "-c", script], text=True) == "sm90\n"
