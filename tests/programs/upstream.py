"""Runs seeded cases of flash-attn's own tests through the shims, which must be importable.

    python -m tests.programs.upstream tests/test_flash_attn.py --cases 1500
    python -m tests.programs.upstream hopper/test_flash_attn.py --cases 1500
    python -m tests.programs.upstream hopper/test_flash_attn.py --cases 10 --only race_condition

The files have a million cases, which pytest would take minutes to collect, so this draws from their
`parametrize` marks. On a GPU they run unedited. With `--cpu`, the word "cuda" in them is replaced.
"""

import random
import sys
import traceback
import types
from collections import Counter
from contextlib import redirect_stdout
from io import StringIO
from itertools import cycle, islice

import click
import pytest
import torch

from tests.flash_attn_sdist import source_tree

_DRAWS = 1000  # for one case that is short enough
_AS_A_HOPPER_GPU = (9, 0)
# These repeat a call up to a thousand times, beside 70 GB of ballast, so they run only if named.
_NEEDS_A_WHOLE_GPU = "race_condition"


def load(file, on_cpu):
    path = source_tree() / file
    source = path.read_text()
    if on_cpu:
        torch.cuda.get_device_capability = lambda device=None: _AS_A_HOPPER_GPU
        torch.cuda.get_device_properties = lambda device: types.SimpleNamespace(total_memory=2**40)
        source = source.replace('"cuda"', '"cpu"').replace("'cuda'", "'cpu'")
    sys.path.append(str(path.parent))  # last, since the real flash_attn_interface is there too
    module = types.ModuleType("upstream")
    exec(compile(source, path, "exec"), vars(module))
    return [function for name, function in vars(module).items() if name.startswith("test_")]


def draw(test, chance, longest):
    """Arguments for the test, or None if all of its sequences are too long."""
    for _ in range(_DRAWS):
        case = {}
        for mark in getattr(test, "pytestmark", ()):
            names, choices = mark.args
            names, choice = [name.strip() for name in names.split(",")], chance.choice(choices)
            case |= zip(names, choice if len(names) > 1 else [choice], strict=True)
        if all(size <= longest for name, size in case.items() if name.startswith("seqlen")):
            return case
    return None


def outcome(test, case):
    try:
        with redirect_stdout(StringIO()):
            test(**case)
    except pytest.skip.Exception:
        return "skipped by the test"
    except NotImplementedError as refusal:
        return f"refused: {refusal}"
    except Exception as error:
        line = traceback.extract_tb(error.__traceback__)[1]
        print(f"{test.__name__} {case}\n  line {line.lineno}: {line.line}\n  {error!r}", flush=True)
        return "FAILED"
    return "passed"


@click.command()
@click.argument("file")
@click.option("--cases", default=1500, show_default=True)
@click.option("--seed", default=0, show_default=True)
@click.option("--longest", default=2**20, help="Leave out cases with longer sequences.")
@click.option("--only", default="", help="Only the tests whose names end with this.")
@click.option("--cpu", is_flag=True)
def main(file, cases, seed, longest, only, cpu):
    chance, counts = random.Random(seed), Counter()
    # That test reads the schemas of the original's compiled operators, which are not an interface.
    tests = [t for t in load(file, cpu) if t.__name__ != "test_flash3_bw_compatibility"]
    if only != _NEEDS_A_WHOLE_GPU:
        tests = [t for t in tests if not t.__name__.endswith(_NEEDS_A_WHOLE_GPU)]
    tests = [t for t in tests if t.__name__.endswith(only) and draw(t, chance, longest)]
    for test in islice(cycle(tests), cases):
        counts[test.__name__, outcome(test, draw(test, chance, longest))] += 1
    for (name, result), count in sorted(counts.items()):
        print(f"{count:5} {name}: {result}")
    sys.exit(any(result == "FAILED" for _, result in counts))


if __name__ == "__main__":
    main()
