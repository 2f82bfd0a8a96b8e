"""The JSON Schema, the documented examples, and catalogs that extend another."""

import json
import re
import subprocess

import jsonschema
import pytest

from fmhagen.codegen import Selection, make_plan
from fmhagen.codegen.catalog import includes, parse_api, parse_library, parse_space
from fmhagen.codegen.catalog.document import read_document
from fmhagen.codegen.dispatch import calls
from tests.codegen.support import ROOT

SCHEMA = json.loads((ROOT / "fmhagen/catalog.schema.json").read_text())
REFERENCE = (ROOT / "docs/catalog.md").read_text()


def schema_errors(path):
    document = read_document(path, versioned=False).plain()
    return [
        error.message for error in jsonschema.Draft202012Validator(SCHEMA).iter_errors(document)
    ]


def example(heading, language):
    return re.search(rf"## {heading}\n.*?```{language}\n(.*?)```", REFERENCE, re.DOTALL)[1]


@pytest.mark.parametrize("path", sorted((ROOT / "fmhagen").rglob("*.yaml")), ids=lambda p: p.name)
def test_our_catalog_meets_the_schema(path):
    assert schema_errors(path) == []


def test_the_schema_finds_a_misspelt_key(project):
    jsonschema.Draft202012Validator.check_schema(SCHEMA)
    assert schema_errors(project.config) == []
    project.edit("companions:", "companion:")
    assert "'companion'" in schema_errors(project.config)[0]


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        (None, includes.CATALOG_KEYS),
        ("library", includes.LIBRARY_KEYS),
        ("target", parse_library.TARGET_KEYS),
        ("option", parse_library.OPTION_KEYS),
        ("receipt", parse_library.RECEIPT_KEYS),
        ("api", parse_api.API_KEYS + parse_api.FAMILY_KEYS),
        ("family", parse_api.FAMILY_KEYS),
        ("dispatcher", parse_api.DISPATCHER_KEYS),
        ("companion", parse_api.COMPANION_KEYS),
        ("call_field", calls.FIELD_KEYS),
        ("build", parse_space.BUILD_KEYS),
    ],
)
def test_schema_parser_and_reference_know_the_same_keys(name, keys):
    assert set((SCHEMA["$defs"][name] if name else SCHEMA)["properties"]) == set(keys)
    assert [key for key in keys if not re.search(rf"`{key}`|\b{key}:", REFERENCE)] == []


def test_the_reference_example_computes(project, need_tool):
    project.write("instances.yaml", example("A complete example", "yaml"))
    project.write("scale.cpp.j2", example("A complete example", "jinja"))
    project.ok("-o", project.out)
    project.write(
        "out/main.c",
        """\
        #include <stdio.h>
        #include "fmhagen_args.h"
        int main(void) {
          double data[] = {1, 2, 3};
          fmhagen_scale_args args = {FMHAGEN_DTYPE_FP64, 2, 10.0, data};
          fmhagen_result result;
          int status = fmhagen_scale(&args, &result);
          printf("%d %s %g %g %g", status, result.instance, data[0], data[1], data[2]);
        }
        """,
    )
    sources = [path.name for path in project.out.glob("*.cpp")]
    for command in (
        [need_tool("gcc"), "-std=c99", "-pedantic", "-Werror", "-c", "main.c"],
        [need_tool("g++"), "-std=c++17", f"-I{ROOT}/fmhagen/kernels", *sources, "main.o"],
    ):
        subprocess.run(command, cwd=project.out, check=True)
    assert subprocess.check_output(project.out / "a.out") == b"0 scale_fp64_b8_pad 10 20 3"


def test_our_catalog_takes_a_receipt_a_pass_set_and_a_tile(project):
    project.write("instances.yaml", example("Extending a catalog", "yaml"))
    assert schema_errors(project.config) == []
    files = project.ok("--targets", "cpu", "-r", "mine", "--passes", "cc", "-l").stdout.split()
    assert [file for file in files if file.startswith("fwd_")] == ["fwd_cpu_bf16.cc", "fwd_api.cc"]
    ours = make_plan(Selection(targets=("sm80",))).instances
    added = {i.name for i in project.plan(targets=("sm80",)).instances} - {i.name for i in ours}
    assert added == {"fwd_sm80_mma_d32_bf16_m64_n64"}
    answer = project.ok("explain", "--targets", "sm80", "dtype=bf16", "hdim=32").stdout
    assert answer.split()[0] in added


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("attention:", "atention:", "unknown library 'atention' (did you mean 'attention'?)"),
        ("portable:", "portible:", "unknown family 'fwd.portible' (did you mean 'fwd.portable'?)"),
        ("fwd:", "fdw:", "unknown family 'fdw.portable' (did you mean 'fwd.portable'?)"),
    ],
)
def test_a_misspelt_extension_is_not_ignored(project, old, new, expected):
    project.write("instances.yaml", example("Extending a catalog", "yaml"))
    project.edit(old, new)
    assert expected in project.refuses("--targets", "sm80", "-l")


def test_the_ck_catalog_takes_a_tile(project):
    project.write(
        "instances.yaml",
        """\
        schema: 1
        include: [fmhagen]
        apis:
          pagedkv_prefill:
            add_rows:
              - rows: [hdim, bm0, bn0, bk0, bn1, bk1, warps, wm, wk, occupancy]
                values: [[64, 128, 64, 32, 64, 32, 4, 32, 16, -1]]
        """,
    )
    names = project.names("-a", "pagedkv_prefill")
    assert sum("_d64_" in name for name in names) == sum("_d128_" in name for name in names) > 0
    assert "_d64_" in names[0]


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ("values: [[32, 8]]", [32, 64, 128]),
        ("values: [[32, 8]], replace: true", [32]),
        ("values: [[32, 8]], replace: true, when: dtype == 'bf16'", [64, 128]),
    ],
)
def test_added_rows_come_first(project, entry, expected):
    text = "schema: 1\ninclude: [instances.yaml]\n"
    text += f"apis: {{fwd: {{add_rows: [{{rows: [hdim, tile], {entry}}}]}}}}"
    project.config = project.write("more.yaml", text)
    names = project.names("-a", "fwd", "-f", "*fp16")
    assert names == [f"fwd_large_d{hdim}_fp16" for hdim in expected]


def test_rows_for_no_table_name_the_tables(project):
    project.edit("    serves:\n", "    add_rows: [{rows: [hdim], values: [[1]]}]\n    serves:\n")
    assert "the family's tables: [hdim, tile]" in project.refuses("-l")


def test_a_family_that_yields_takes_no_call_from_added_rows():
    call = {"device": "cuda", "arch": 80, "dtype": "bf16", "hdim": 64, "hdim_v": 64}
    call |= {"seqlen_q": 49, "seqlen_k": 49, "bias": "none"}
    config = ROOT / "tests" / "releases" / "catalogs" / "add_rows.yaml"
    plans = [make_plan(Selection(*each, targets=("sm80",))) for each in ((), (config,))]
    assert [plan.serving("fwd", call).family.name for plan in plans] == ["short", "portable"]
