"""The `fmhagen` command. Subcommands are imported only when used, so that listing starts fast."""

from __future__ import annotations

import importlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from fmhagen.cli.generate import generate, output_flags
from fmhagen.cli.script_flags import SCRIPT_FLAGS, split_flags
from fmhagen.cli.selection import selection_flags
from fmhagen.codegen import Selection, UserError
from fmhagen.codegen.errors import unknown, within_limits
from fmhagen.codegen.planning.shards import Shard

COMMANDS = {
    "build": "fmhagen.cli.build:command",
    "prune": "fmhagen.cli.prune:command",
    "tune": "fmhagen.cli.tune:command",
    "wheel": "fmhagen.cli.wheel:command",
    "shim": "fmhagen.cli.shim:command",
    "explain": "fmhagen.cli.explain:command",
    "report": "fmhagen.cli.report:command",
    "init": "fmhagen.cli.init:command",
    "doctor": "fmhagen.cli.doctor:command",
    "cmake_dir": "fmhagen.cli.cmake_dir:command",
    "cmake_plan": "fmhagen.cli.cmake_plan:command",
}


class _Refusal(click.ClickException):
    exit_code = 2


class _Program(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module, _, name = COMMANDS[cmd_name].partition(":")
        command: click.Command = getattr(importlib.import_module(module), name)
        return command

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        command = self.get_command(ctx, _underscored(args[0])) if args else None
        ours, theirs = split_flags(command or self, args)
        ctx.meta[SCRIPT_FLAGS] = tuple(theirs)
        return super().parse_args(ctx, ours)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if _underscored(args[0]) not in COMMANDS and not ctx.resilient_parsing:
            commands = {name: self.get_command(ctx, name) for name in COMMANDS}
            raise unknown(
                "command", args[0], [n for n, c in commands.items() if c and not c.hidden]
            )
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with within_limits():
                return super().invoke(ctx)
        except UserError as error:
            raise _Refusal(str(error)) from None


def _underscored(token: str) -> str:
    return token.replace("-", "_")


def _print_version(context: click.Context, _: click.Parameter, wanted: bool) -> None:
    if not wanted or context.resilient_parsing:
        return
    from fmhagen.build_support.errors import SettingError
    from fmhagen.build_support.wheels.archive import own_version

    try:
        click.echo(f"fmhagen, version {own_version()}")
    except SettingError as error:
        raise _Refusal(str(error)) from None
    context.exit()


@click.group(
    "fmhagen",
    cls=_Program,
    invoke_without_command=True,
    context_settings={"token_normalize_func": _underscored, "help_option_names": ["-h", "--help"]},
)
@selection_flags
@output_flags
@click.option("--version", is_flag=True, expose_value=False, is_eager=True, callback=_print_version,
              help="Show the version and exit.")  # fmt: skip
@click.pass_context
def main(
    context: click.Context,
    selection: Selection,
    list_blobs: str | None,
    output_dir: Path | None,
    shard: Shard | None,
    unreachable: bool,
) -> None:
    """List, generate, prune and build kernels from a YAML catalog.

    With no command, lists or writes the selected sources. The defaults are those of Composable
    Kernel's generate.py: its instances, --api fwd and receipt 0.

    \b
    Examples:
      fmhagen --targets cpu --api fwd,bwd --list_blobs
      fmhagen --api fwd,bwd --receipt pytorch --passes pytorch -o generated
      fmhagen build --targets cpu -o module --check
    """
    flags = (list_blobs, output_dir, shard, unreachable)
    if context.invoked_subcommand is None:
        generate(selection, list_blobs, output_dir, shard, unreachable=unreachable)
    elif replace(selection, script_flags=()) != Selection() or any(flags):
        raise click.UsageError(f"put the flags after `{context.invoked_subcommand}`")
