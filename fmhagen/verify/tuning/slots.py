"""What there is to tune: the instances that serve the traced calls, and the rivals of each."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fmhagen.codegen import Call, Instance, Plan
from fmhagen.codegen.planning.tiles import candidates

APIS = ("fwd", "bwd", "fwd_splitkv", "mla_decode")
# The features that workloads.py can put into a call.
FEATURES = frozenset(
    {"varlen", "paged", "masked", "local", "softcap", "alibi", "sinks"}
    | {"bias", "dbias", "dropout", "deterministic", "fp8"}
)

_MOST_TIMED_CALLS = 4
# The reference holds every score in fp64, so it checks a smaller call. Odd lengths end in mid-tile.
_CHECKED_BATCH = 2
_CHECKED_HEADS = 4
_CHECKED_LENGTH = 777
# With too few rows to fill the GPU, a prompt's instance would hand the call to another kernel.
_CHECKED_PROMPT_ROWS = 25_000
_LONGEST_DECODE = 16


@dataclass(frozen=True, eq=False)
class Slot:
    """A place in the dispatch order, which the default holds and a candidate may take."""

    default: Instance
    candidates: Sequence[Instance]
    timed_calls: Sequence[Call]
    checked_call: Call


def slots_for(
    plan: Plan, calls: Iterable[tuple[str, Call]], note: Callable[[str], None]
) -> list[Slot]:
    """Takes pairs of an API and a call that the plan serves."""
    served: dict[Instance, list[Call]] = {}
    for api_name, call in calls:
        instance = plan.serving(api_name, call)
        assert instance is not None
        if call not in served.setdefault(instance, []):
            served[instance].append(call)
    slots = []
    for default, own in served.items():
        api = plan.library.apis[default.api]
        of_api = [call for each in served if each.api == api.name for call in served[each]]
        rivals = [each for each in candidates(default) if _same_calls(plan, each, default, of_api)]
        if not rivals or api.name not in APIS:
            continue
        others = [name for name in api.features if name not in {*FEATURES, "page_size"}]
        if repeatable := [c for c in own if all(c[n] == api.call[n].zero for n in others)]:
            heaviest = sorted(repeatable, key=_work, reverse=True)[:_MOST_TIMED_CALLS]
            small = _shrunk(heaviest[0])
            checked = small if all(_serves(plan, each, small) for each in rivals) else heaviest[-1]
            slots.append(Slot(default, rivals, heaviest, checked))
        else:
            used = ", ".join(name for name in others if own[0][name] != api.call[name].zero)
            note(f"{default.name} is not tuned: a trace cannot repeat calls with {used}")
    return slots


def tiles_with(plan: Plan, winners: Mapping[Instance, Instance]) -> list[Instance]:
    """All tiles of the tuned functions in dispatch order, with each winner in its slot."""
    tiles: dict[str, Instance] = {}
    for old in dict.fromkeys(tile for default in winners for tile in default.all_tiles()):
        tile = winners.get(old, old)
        if earlier := tiles.get(tile.name):
            # Two slots now have one tile, which must serve the calls of both.
            needs, earlier_needs = plan.rules(tile.api).needs_of_each([tile, earlier])
            if not earlier_needs & ~needs:
                continue
            del tiles[tile.name]
        tiles[tile.name] = tile
    return list(tiles.values())


def _serves(plan: Plan, instance: Instance, call: Call) -> bool:
    rules = plan.rules(instance.api)
    (needs,) = rules.needs_of_each([instance])
    return not needs & ~rules.holding(call)


def _same_calls(plan: Plan, candidate: Instance, default: Instance, calls: Iterable[Call]) -> bool:
    """A candidate that gave up a call, or took another slot's, would make the timings moot."""
    return all(_serves(plan, candidate, call) == _serves(plan, default, call) for call in calls)


def _work(call: Call) -> int:
    return int(call["batch"] * call["heads"] * call["seqlen_q"] * call["seqlen_k"])


def _shrunk(call: Call) -> dict[str, Any]:
    heads = max(1, min(call["heads"], _CHECKED_HEADS) // call["group"]) * call["group"]
    batch, seqlen_q = min(call["batch"], _CHECKED_BATCH), min(call["seqlen_q"], _CHECKED_LENGTH)
    if seqlen_q > _LONGEST_DECODE:
        rows = min(call["batch"] * call["heads"] * call["seqlen_q"], _CHECKED_PROMPT_ROWS)
        batch = max(batch, math.ceil(rows / (heads * seqlen_q)))
    return {
        **call,
        "batch": batch,
        "heads": heads,
        "seqlen_q": seqlen_q,
        "seqlen_k": min(call["seqlen_k"], _CHECKED_LENGTH),
    }
