"""Parses a library's APIs and their families."""

from __future__ import annotations

import fnmatch
import os
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from fmhagen.codegen.catalog.c_names import identifier
from fmhagen.codegen.catalog.document import Node, read_document
from fmhagen.codegen.catalog.expressions import (
    Expression,
    all_of,
    combine,
    literal,
    names_in,
    parse_expression,
)
from fmhagen.codegen.catalog.fragments import DIGEST, FragmentFormat
from fmhagen.codegen.catalog.includes import PACKAGE
from fmhagen.codegen.catalog.model import Api, Clause, Companion, Dispatcher, Family, Target
from fmhagen.codegen.catalog.parse_space import (
    condition,
    expression,
    fragment_clauses,
    parse_build,
    parse_name,
    parse_space,
)
from fmhagen.codegen.catalog.parse_supports import with_supports
from fmhagen.codegen.dispatch.calls import CallField, Enums, parse_call
from fmhagen.codegen.dispatch.structs import Struct
from fmhagen.codegen.dispatch.translate import Code
from fmhagen.codegen.errors import UserError, unknown

TEMPLATES = PACKAGE / "templates"
DEFAULT_DISPATCHER = TEMPLATES / "abi" / "dispatcher.cpp.j2"
CURRENT_TILE = "current"  # in `candidates`, the variables of the instance that is being tuned

API_KEYS = (
    *("families", "args", "call", "dispatcher", "filter_order"),
    *("always_supported", "default_supports"),
)
FAMILY_KEYS = (
    *("space", "name", "template", "serves", "supports", "priority", "targets"),
    *("companions", "standalone", "build", "add_rows", "tuning", "fragments", "file"),
    *("candidates", "yields_to_added_rows"),
)
FORMER_FAMILY_KEYS = ("space", "name", "serves", "supports", "targets")
DISPATCHER_KEYS = ("name", "template", "includes", "prepare", "build")
COMPANION_KEYS = ("family", "match", "at_least", "when", "many", "optional")


class Context(NamedTuple):
    """What the library declares before its APIs."""

    names: frozenset[str]  # constants and options
    targets: Mapping[str, Target]
    enums: Enums
    structs: Mapping[str, Struct]
    refusals: frozenset[str]  # the names that the options' `refuses` read
    fragment_format: FragmentFormat | None


class Calls(NamedTuple):
    """What an API says about its calls, for its families' rules."""

    fields: Mapping[str, CallField]
    features: tuple[str, ...]  # the fields that an instance must declare
    default_supports: Node


def parse_apis(node: Node, context: Context) -> dict[str, Api]:
    families = {name: _family_nodes(api) for name, api in node.mapping().items()}
    _check_extended(families)
    companions = {
        _family_key(api, slot["family"])
        for api, nodes in families.items()
        for family in nodes.values()
        for slot in family["companions"].mapping().values()
        if slot["family"]
    }
    apis = {
        identifier(name, api.at): _parse_api(name, api, families[name], companions, context)
        for name, api in node.mapping().items()
    }
    _check_companions({family.key: family for a in apis.values() for family in a.families.values()})
    return apis


def parse_former_families(
    file: Node, apis: Mapping[str, Api], context: Context
) -> dict[str, tuple[Family, ...]]:
    """Families that are never generated. They say which calls the names in old receipts served."""
    if not file:
        return {}
    document = read_document(file.path(), versioned=True, at=file.at).record(("schema", "apis"))
    former = {}
    for api, node in document["apis"].record(apis).mapping().items():
        calls = Calls(apis[api].call, apis[api].features, Node(None, node.at))
        families = []
        for name, family in node.record(("families",))["families"].mapping().items():
            family.record(FORMER_FAMILY_KEYS, required=("name", "serves"))
            # The file stands in for the template, which every family must have.
            whole = Node({**family.mapping(), "template": file}, family.at)
            serves = condition(family["serves"], None)
            families.append(_parse_family(api, name, whole, serves, calls, context))
        former[api] = tuple(families)
    return former


def call_names(call: Collection[str]) -> set[str]:
    return {f"call.{name}" for name in call}


def _family_nodes(api: Node) -> dict[str, Node]:
    api.record((*API_KEYS, *FAMILY_KEYS))
    inline = {key: child for key, child in api.mapping().items() if key in FAMILY_KEYS}
    if not inline:
        return api["families"].mapping()
    if "main" in api["families"].mapping():
        raise UserError("the API's own family keys already make the family 'main'", api.at)
    return {"main": Node(inline, api.at)} | api["families"].mapping()


def _check_extended(families: Mapping[str, Mapping[str, Node]]) -> None:
    """A family with `add_rows` and no `space` is a misspelt name of an included family."""
    nodes = {f"{api}.{key}": node for api in families for key, node in families[api].items()}
    whole = [key for key, node in nodes.items() if node["space"]]
    for key, node in nodes.items():
        if node["add_rows"] and key not in whole:
            raise unknown("family", key, whole, node["add_rows"].at)


def _family_key(api: str, node: Node) -> str:
    return node.text() if "." in node.text() else f"{api}.{node.text()}"


def _parse_api(
    name: str, node: Node, nodes: Mapping[str, Node], companions: Collection[str], context: Context
) -> Api:
    args = context.structs[node["args"].choice("struct", context.structs)] if node["args"] else None
    call = parse_call(node["call"], args, context.enums)
    rules = {key: condition(family["serves"], None) for key, family in nodes.items()}
    if not args and not call:
        # With no struct there is no C++ dispatcher, and the fields are those that the rules read.
        read = sorted(n for n in names_in(rules.values()) if n.startswith("call."))
        call = {n[5:]: CallField(n[5:], Code("", ""), node.at) for n in read}
    if not any(rules.values()):
        rules = {key: literal(True, node.at) for key in nodes if f"{name}.{key}" not in companions}
    undeclared = names_in(rule for key, rule in rules.items() if not nodes[key]["supports"])
    features = _features(node["always_supported"], call, args, undeclared | context.refusals)
    calls = Calls(call, features, node["default_supports"])
    families = {
        identifier(key, family.at): _parse_family(name, key, family, rules.get(key), calls, context)
        for key, family in nodes.items()
    }
    has_added_rows = any(family["add_rows"] for family in nodes.values())
    for key, family in nodes.items():
        if family["yields_to_added_rows"].flag() and has_added_rows and not family["add_rows"]:
            families[key] = replace(families[key], priority=literal(-1, family.at))
    filter_order = tuple(part.choice("family", families) for part in node["filter_order"])
    dispatcher = _parse_dispatcher(name, node["dispatcher"], args, context)
    return Api(name, args, call, features, families, dispatcher, filter_order)


def _features(
    always: Node, call: Mapping[str, CallField], args: Struct | None, tested: Collection[str]
) -> tuple[str, ...]:
    """The call fields that an instance must declare.

    A catalog that extends a library without using `supports` may add a field just to test it in a
    rule of its own, which is then in `tested`. If the field reads no appended argument, it tells
    the library's own instances nothing new, and they go on serving such calls.
    """
    exempt = {entry.choice("call field", call) for entry in always.flattened()}
    if args and args.appended_after:
        appended = {f"args.{field.path}" for field in args.appended}
        exempt |= {
            name
            for name, field in call.items()
            if f"call.{name}" in tested
            and field.at.file != always.at.file
            and not field.arguments & appended
        }
    return tuple(name for name in call if name not in exempt)


def _parse_dispatcher(
    api: str, node: Node, args: Struct | None, context: Context
) -> Dispatcher | None:
    node.record(DISPATCHER_KEYS)
    if not args and not node["template"]:
        if node:
            raise UserError("a dispatcher needs a `template`, or its API `args`", node.at)
        return None
    template = find_template(node["template"]) if node["template"] else DEFAULT_DISPATCHER
    return Dispatcher(
        file=node["name"].text(f"{api}_api") + _extension(template),
        template=template,
        includes=node["includes"].texts(),
        prepare=node["prepare"].text(""),
        build=parse_build(node["build"], context.names | {"api"}),
    )


def _parse_family(
    api: str,
    name: str,
    node: Node,
    serves: Expression | None,
    calls: Calls,
    context: Context,
) -> Family:
    node.record(FAMILY_KEYS, required=("name", "template"))
    targets = _family_targets(node["targets"], context.targets)
    of_target = set.intersection(*({"target", *context.targets[t].vars} for t in targets))
    outer = context.names | of_target | {"api", "family"}
    leading: tuple[Clause, ...] = ()
    if node["fragments"].flag():
        taken, at = context.fragment_format, node["fragments"].at
        if taken is None:
            raise UserError("the library must declare `fragments` too", at)
        leading = fragment_clauses(taken, outer, at)
        if serves:
            serves = all_of([parse_expression(f"call.{taken.field} == {DIGEST}", at), serves], at)
    ahead = outer.union(*(clause.names for clause in leading))
    clauses = leading + parse_space(node["space"], node["add_rows"], ahead)
    variables = tuple(variable for clause in clauses for variable in clause.names)
    known = outer.union(variables)
    naming = parse_name(node["name"], known)
    file = parse_name(node["file"], known) if node["file"] else None
    priority = condition(node["priority"], known)
    companions = tuple(
        _parse_companion(api, slot, child, known)
        for slot, child in node["companions"].mapping().items()
    )
    build = parse_build(node["build"], known)
    if serves:
        in_rule = known | call_names(calls.fields)
        supports = node["supports"] or calls.default_supports
        serves = with_supports(
            serves.check(in_rule), supports, calls.features, calls.fields, in_rule
        )
    elif node["supports"]:
        raise UserError("`supports` needs `serves`: companions take no calls", node["supports"].at)
    axes = tuple(name for clause in clauses if clause.kind != "let" for name in clause.names)
    tuning = tuple(axis.choice("axis", axes) for axis in node["tuning"].flattened())
    cases = [case for clause in clauses for case in clause.cases + clause.added]
    read = names_in(
        [
            *(naming, file, serves, priority, build.cost, build.memory),
            *(*build.flags, *build.defines, *build.include_dirs, *build.link_flags),
            *(part for case in cases for part in (case.when, case.values)),
            *(part for companion in companions for part in (companion.values, companion.when)),
        ]
    )
    template = find_template(node["template"])
    return Family(
        api=api,
        name=name,
        targets=tuple(targets),
        per_target=bool(read & of_target),
        clauses=clauses,
        variables=variables,
        axes=axes,
        tuning=tuning,
        candidates=_parse_candidates(node["candidates"], tuning, outer | ({*axes} - {*tuning})),
        naming=naming,
        file=file,
        template=template,
        extension=_extension(template),
        serves=serves,
        priority=priority,
        companions=companions,
        standalone=node["standalone"].flag(),
        per_fragment=bool(leading),
        build=build,
        at=node.at,
    )


def _family_targets(node: Node, known: Collection[str]) -> list[str]:
    """Each entry is a name or a glob. With no entry, a family is for every target."""
    matches = (fnmatch.filter(known, t.text()) or [t.choice("target", known)] for t in node)
    return [*dict.fromkeys(name for names in matches for name in names)] or [*known]


def _parse_candidates(
    node: Node, tuning: Collection[str], known: Collection[str]
) -> tuple[Clause, ...]:
    clauses = parse_space(node, Node(None, node.at), {*known, CURRENT_TILE})
    for clause in clauses:
        for name in clause.names if clause.kind != "let" else ():
            if name not in tuning:
                raise unknown("tuning axis", name, tuning, clause.at)
    return clauses


def _parse_companion(api: str, slot: str, node: Node, known: Collection[str]) -> Companion:
    node.record(COMPANION_KEYS, required=("family",))
    match = node["match"]
    pairs = {n.text(): n for n in match} if isinstance(match.value, list) else match.mapping()
    values = [expression(value, known) for value in pairs.values()]
    return Companion(
        slot=identifier(slot, node.at),
        family=_family_key(api, node["family"]),
        variables=tuple(pairs),
        values=combine(f"({'{}, ' * len(values)})", values, node.at),
        at_least=tuple((k, expression(v, known)) for k, v in node["at_least"].mapping().items()),
        when=condition(node["when"], known),
        many=node["many"].flag(),
        optional=node["optional"].flag(),
    )


def _check_companions(families: Mapping[str, Family]) -> None:
    for family in families.values():
        for companion in family.companions:
            if companion.family not in families:
                raise unknown("family", companion.family, families, companion.values.at)
            variables = families[companion.family].variables
            for variable in (*companion.variables, *dict(companion.at_least)):
                if variable not in variables:
                    kind = f"variable of {companion.family}:"
                    raise unknown(kind, variable, variables, companion.values.at)


def find_template(node: Node) -> Path:
    for path in (node.path(), TEMPLATES / node.text()):
        if os.path.isfile(path):
            return path
    raise UserError(f"the template {node.path()} does not exist", node.at)


def _extension(template: Path) -> str:
    stem = template.name.removesuffix(".j2").removesuffix(".jinja")
    return Path(stem).suffix or ".cpp"
