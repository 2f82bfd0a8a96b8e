"""What the catalog says of every CUDA instance. Nothing is compiled."""

import re
from functools import cache
from itertools import product

import pytest
import torch

from fmhagen.codegen import Selection, make_plan
from fmhagen.ops import c_args
from fmhagen.verify.build_check import sample_for

# The most that one block may ask for, by compute capability.
SHARED_KB = {
    "sm75": 64, "sm80": 163, "sm86": 99, "sm87": 163, "sm88": 99, "sm89": 99, "sm90": 227,
    "sm100": 227, "sm103": 227, "sm110": 227, "sm120": 99, "sm121": 99, "generic": 99,
}  # fmt: skip
PLAIN_CALL = {
    "device": "cuda",
    "dtype": "bf16",
    "hdim": 128,
    "hdim_v": 128,
    "batch": 2,
    "heads": 8,
    "group": 1,
    "seqlen_q": 1000,
    "seqlen_k": 1000,
    "bias": "none",
    **dict.fromkeys(("varlen", "masked", "local", "softcap", "alibi", "dropout"), False),
    **dict.fromkeys(("dbias", "deterministic"), False),
}
FEATURES = [
    {},
    {"varlen": True, "masked": True, "local": True, "group": 4, "deterministic": True},
    {"softcap": True},
    {"bias": "same", "dbias": True},
    {"bias": "mask"},
    {"alibi": True},
    {"dropout": True},
]


@cache
def plan_for(target, *options):
    return make_plan(Selection(targets=(target,), options=tuple((o, "true") for o in options)))


def serving(plan, api, **call):
    return plan.serving(api, PLAIN_CALL | {"arch": plan.targets[0].vars["arch"]} | call)


def shared_memory(plan):
    return {i.name: i.variables["smem"] for i in plan.instances if "smem" in i.variables}


@pytest.mark.parametrize("target", SHARED_KB)
def test_every_instance_fits_its_targets_shared_memory(target):
    sizes = shared_memory(plan_for(target))
    assert sizes
    assert [name for name, size in sizes.items() if size > SHARED_KB[target] * 1024] == []


def test_small_tiles_on_sm90_are_those_of_sm120():
    borrowed = shared_memory(plan_for("sm90", "force_fallback", "small_tiles"))
    renamed = {name.replace("sm90", "sm120"): size for name, size in borrowed.items()}
    assert renamed == shared_memory(plan_for("sm120"))


@pytest.mark.parametrize("target", SHARED_KB)
@pytest.mark.parametrize("api", ["fwd", "bwd"])
def test_every_head_dim_and_feature_gets_a_tile_that_holds_it(target, api):
    plan = plan_for(target)
    dims = [8, 32, 40, 64, 72, 96, 104, 128, 136, 192, 200, 256]
    dims += [] if target == "sm75" else [264, 512]
    for hdim, hdim_v, features in product(dims, dims, FEATURES):
        instance = serving(plan, api, dtype="fp16", hdim=hdim, hdim_v=hdim_v, **features)
        assert instance, (hdim, hdim_v, features)
        assert instance.variables["hdim"] >= hdim
        assert instance.variables["hdim_v"] >= hdim_v


@pytest.mark.parametrize(
    ("target", "isa"), [("sm80", "80"), ("sm90", "90a"), ("sm100", "100"), ("sm120", "120")]
)
def test_sources_get_machine_code_and_ptx_of_their_target(target, isa):
    flags = {source.flags for source in plan_for(target).sources() if source.toolchain == "cuda"}
    for each in flags:
        assert [flag for flag in each if flag.startswith("-gencode")] == [
            f"-gencode=arch=compute_{isa},code=sm_{isa}",
            f"-gencode=arch=compute_{isa},code=compute_{isa}",
        ]
    assert flags


@pytest.mark.parametrize(("target", "codes"), [("sm86", ["sm"]), ("generic", ["sm", "compute"])])
def test_no_ptx_leaves_it_only_to_the_target_for_unknown_gpus(target, codes):
    sources = [each for each in plan_for(target, "no_ptx").sources() if each.toolchain == "cuda"]
    found = {tuple(re.findall(r",code=([a-z]+)", " ".join(each.flags))) for each in sources}
    assert found == {tuple(codes)}


def test_force_fallback_leaves_sm90_the_families_of_sm100():
    def families(plan):
        return {(instance.api, instance.family.name) for instance in plan.instances}

    assert families(plan_for("sm90", "force_fallback")) == families(plan_for("sm100"))
    assert families(plan_for("sm90")) - families(plan_for("sm100")) == {
        (api, "sm90") for api in ("fwd", "bwd", "fwd_splitkv", "mla_decode", "mla_sparse")
    } | {("fwd", "sm90_fp8"), ("fwd_splitkv", "sm90_fp8"), ("fwd_splitkv", "sm90_fp8_cache")}


@pytest.mark.parametrize("target", ["sm90", "sm120"])
@pytest.mark.parametrize(
    ("option", "call"),
    [("disable_varlen_bwd", {"varlen": True}), ("disable_mla_bwd", {"hdim": 192})],
)
def test_a_disabled_backward_pass_is_refused_by_name(target, option, call):
    plan = plan_for(target, option)
    assert serving(plan, "bwd", **call) is None
    facts = PLAIN_CALL | {"arch": plan.targets[0].vars["arch"]} | call
    assert option in plan.describe_miss("bwd", facts)
    assert serving(plan, "fwd", **call)
    assert serving(plan, "bwd")


def test_disable_mla_bwd_drops_only_those_instances():
    kept = {instance.name for instance in plan_for("sm120", "disable_mla_bwd").instances}
    dropped = [i for i in plan_for("sm120").instances if i.name not in kept]
    assert {(i.api, i.variables["hdim"], i.variables["hdim_v"]) for i in dropped} == {
        ("bwd", 192, 128)
    }


def companions_of(plan, instance):
    slots = plan.spaces.companions(instance)
    return {slot: [each.name for each in found] for slot, found in slots.items()}


@pytest.mark.parametrize("fp8", ["none", "qkv"])
@pytest.mark.parametrize("hdim", [48, 128, 192])
def test_a_mixed_batch_hands_each_sequence_to_the_instance_that_it_would_get_alone(hdim, fp8):
    plan, call = plan_for("sm90"), {"hdim": hdim, "hdim_v": hdim, "fp8": fp8, "page_size": 0}
    prompt, tall, narrow = (
        serving(plan, "fwd_splitkv", seqlen_q=n, **call) for n in (129, 128, 16)
    )
    assert companions_of(plan, prompt)["split_kv"] == [tall.name]
    assert companions_of(plan, tall)["narrow"] == [narrow.name]


def test_an_added_tall_tile_gets_the_first_narrow_one_that_holds_its_dim(tmp_path):
    columns = "hdim, row_warps, key_warps, column_warps, key_block, stages"
    rows = f"[{{rows: [{columns}], values: [[192, 4, 1, 1, 32, 2]]}}]"
    apis = f"{{fwd_splitkv: {{families: {{cuda: {{add_rows: {rows}}}}}}}}}"
    config = tmp_path / "mine.yaml"
    config.write_text(f"schema: 1\ninclude: [fmhagen]\nlibraries: {{attention: {{apis: {apis}}}}}")
    plan = make_plan(Selection(config=config, targets=("sm80",), apis=("fwd_splitkv",)))
    added = serving(plan, "fwd_splitkv", hdim=192, hdim_v=192, page_size=0)
    narrow = serving(plan, "fwd_splitkv", hdim=256, hdim_v=256, page_size=0, seqlen_q=1)
    assert added.variables["hdim"] == 192 and companions_of(plan, added)["narrow"] == [narrow.name]


def test_the_samples_of_build_check_reach_the_tiles_for_short_sequences(monkeypatch):
    monkeypatch.setattr(c_args, "arch", lambda index: 90)
    plan = plan_for("sm90")
    short = [each for each in plan.instances if each.family.name == "short"]
    assert short and all(sample_for(plan, each, [torch.device("cuda", 0)]) for each in short)
