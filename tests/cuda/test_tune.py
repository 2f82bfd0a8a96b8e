"""`fmhagen tune`: its search against a stand-in for the GPU, its receipts, and one real run."""

import json
import math
import random
from dataclasses import replace

import pytest
import torch
import yaml

import fmhagen as package
from fmhagen.build_support import hardware, renderings
from fmhagen.build_support.cache import Cache
from fmhagen.build_support.errors import BuildError
from fmhagen.cli import tune
from fmhagen.codegen import Selection, make_plan
from fmhagen.codegen.planning.tiles import candidates
from fmhagen.runtime import router
from fmhagen.verify.tuning import workloads
from fmhagen.verify.tuning.search import TrialError
from fmhagen.verify.tuning.slots import slots_for
from tests.codegen.support import fmhagen
from tests.cuda.test_catalog import PLAIN_CALL, SHARED_KB, plan_for

CALL = {name: x for name, x in PLAIN_CALL.items() if name not in ("dbias", "deterministic")}
CALL |= {"arch": 86, "dtype": "fp16"}
H100_MULTIPROCESSORS = 132


class FakeBench:
    """A "library" is the tile's variables, and `speed` gives its time or raises."""

    def __init__(self, speed):
        self.speed, self.noise = speed, random.Random(0)

    def check(self, library, api, call):
        self.speed(library)

    def seconds(self, library, api, calls):
        return self.speed(library) * self.noise.uniform(1, 1.05)

    def close(self):
        pass


@pytest.fixture
def run_tune(tmp_path, monkeypatch):
    """run_tune(speed, *flags) gives the command's result, and the tile that then serves CALL."""
    trace, receipt = tmp_path / "calls.jsonl", tmp_path / "tuned.yaml"
    trace.write_text(json.dumps({"trace": 1, "library": "attention", "api": "fwd", "call": CALL}))
    monkeypatch.setattr(hardware, "gpus", lambda: [86])

    def build(plan, tile):
        if tile.variables["bm"] == 256:
            raise BuildError("too many registers")
        return tile.variables

    def run(speed, *flags):
        monkeypatch.setattr(tune, "BenchProcess", lambda: FakeBench(speed))
        result = fmhagen("tune", "--trace", trace, "-o", receipt, *flags)
        if result.exit_code:
            return result, None
        return result, make_plan(Selection(receipt=str(receipt))).serving("fwd", CALL)

    monkeypatch.setattr(tune, "_build", build)
    return run


def default():
    return plan_for("sm86").serving("fwd", CALL)


def test_the_receipt_pins_the_fastest_tile_that_is_right(run_tune):
    def speed(tile):
        if tile["bn"] == 128:
            raise TrialError("wrong result: out")
        return 0.5 if (tile["bm"], tile["bn"]) == (64, 64) else 1

    result, tile = run_tune(speed)
    assert (tile.variables["bm"], tile.variables["bn"]) == (64, 64)
    assert tile.function == default().function
    assert "gives way to" in result.stdout
    assert "wrong result" in result.stderr


def test_the_default_stays_unless_the_gain_exceeds_the_noise(run_tune):
    result, tile = run_tune(lambda tile: 1 if tile == default().variables else 0.99)
    assert tile.axes == default().axes
    assert "stays" in result.stdout


def test_the_time_limit_ends_the_search(run_tune):
    result, tile = run_tune(lambda tile: 1, "--time_limit", "1e-9")
    assert "candidates untried" in result.stderr
    assert tile.axes == default().axes


def test_pruning_a_tuned_receipt_keeps_its_tiles(run_tune, tmp_path):
    _, tile = run_tune(lambda tile: 0.5 if tile["bm"] == 64 else 1)
    pruned = tmp_path / "pruned.yaml"
    trace = "--trace", tmp_path / "calls.jsonl"
    assert (
        fmhagen("prune", "--receipt", tmp_path / "tuned.yaml", *trace, "-o", pruned).exit_code == 0
    )
    assert make_plan(Selection(receipt=str(pruned))).serving("fwd", CALL).axes == tile.axes


def test_a_tile_that_does_not_fit_the_gpu_is_refused_with_its_line(run_tune, tmp_path):
    run_tune(lambda tile: 1)
    receipt = tmp_path / "tuned.yaml"
    document = yaml.safe_load(receipt.read_text())
    document["tiles"][0]["bn"] = 1024
    receipt.write_text(yaml.safe_dump(document))
    result = fmhagen("--receipt", receipt, "--list_blobs")
    assert result.exit_code == 2
    assert "tuned.yaml:" in result.stderr and "does not fit" in result.stderr


def test_tiles_of_one_name_are_rendered_apart(tmp_path, monkeypatch):
    monkeypatch.setattr(renderings, "_PROCESS_START", math.inf)
    plan = plan_for("sm86")
    twin = next(tile for tile in candidates(default()) if tile.name == default().name)
    texts = [
        renderings.rendered(replace(plan.narrowed([default()]), instances=(tile,)), Cache(tmp_path))
        for tile in (default(), twin)
    ]
    assert texts[0] != texts[1]


def test_without_a_gpu_nothing_is_written(run_tune, tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "gpus", list)
    result, _ = run_tune(lambda tile: 1)
    assert "none is visible" in result.stderr
    assert not (tmp_path / "tuned.yaml").exists()


@pytest.mark.parametrize("target", ["sm75", "sm86", "sm90"])
def test_every_candidate_fits_its_gpu(target):
    tunable = [i for i in plan_for(target).instances if i.variables.get("dtype") == "fp16"]
    tiles = [tile for instance in tunable[::5] for tile in candidates(instance)]
    assert len(tiles) > 20
    assert max(tile.variables["smem"] for tile in tiles) <= 1024 * SHARED_KB[target]


def cpu_call(api):
    call = {name: field.zero for name, field in hardware.attention_library().apis[api].call.items()}
    call |= {"device": "cpu", "dtype": "fp32", "hdim": 16, "hdim_v": 16, "heads": 4, "group": 2}
    call |= {"batch": 2, "seqlen_q": 3, "seqlen_k": 64}
    if api == "mla_decode":
        call |= {"hdim": 576, "hdim_v": 512, "paged": True, "page_size": 16}
    return call


@pytest.mark.parametrize("api", ["fwd", "bwd", "fwd_splitkv", "mla_decode"])
@pytest.mark.parametrize("featured", [False, True])
def test_a_traced_call_is_repeated_and_judged(api, featured):
    call = cpu_call(api) | {"varlen": featured and api != "mla_decode"}
    call |= {name: featured for name in call if name in ("masked", "softcap", "sinks", "dropout")}
    assert workloads.fault(api, call) == ""
    assert workloads.seconds(api, call) > 0


@pytest.mark.parametrize(
    ("api", "fp8"),
    [
        ("fwd", "kv"),
        ("fwd", "qkv"),
        ("fwd_splitkv", "kv"),
        ("fwd_splitkv", "qkv"),
        ("mla_decode", "kv"),
    ],
)
def test_a_traced_fp8_call_is_repeated_in_fp8(api, fp8, tmp_path, monkeypatch):
    call = cpu_call(api) | {"dtype": "bf16", "fp8": fp8}
    monkeypatch.setenv("FMHAGEN_TRACE", str(tmp_path / "calls.jsonl"))
    with router.fresh():
        assert workloads.fault(api, call) == ""
    assert json.loads((tmp_path / "calls.jsonl").read_text())["call"]["fp8"] == fp8


def test_a_prompt_is_checked_with_rows_enough_to_run_on_its_own_kernel():
    call = cpu_call("fwd_splitkv") | {"device": "cuda", "arch": 90, "dtype": "bf16", "batch": 1}
    call |= {"hdim": 64, "hdim_v": 64, "seqlen_q": 8192, "seqlen_k": 8192}
    [slot] = slots_for(plan_for("sm90"), [("fwd_splitkv", call)], print)
    rows = math.prod(slot.checked_call[name] for name in ("batch", "heads", "seqlen_q"))
    assert "prompt" in slot.default.name
    assert 2 * rows >= H100_MULTIPROCESSORS * max(t.variables["bm"] for t in slot.candidates)


@pytest.mark.gpu
def test_a_module_from_a_real_run_serves_the_traced_call(tmp_path, monkeypatch):
    q = torch.randn(4, 1024, 16, 256, dtype=torch.bfloat16, device="cuda")
    trace, receipt = tmp_path / "calls.jsonl", tmp_path / "tuned.yaml"
    monkeypatch.setenv("FMHAGEN_TRACE", str(trace))
    with router.fresh():
        expected = package.attention(q, q, q)
    monkeypatch.delenv("FMHAGEN_TRACE")
    result = fmhagen("tune", "--trace", trace, "-o", receipt, "--time_limit", "40")
    assert result.exit_code == 0, result.output
    assert "wrong result" not in result.stderr
    assert fmhagen("build", "--receipt", receipt, "-o", tmp_path / "module").exit_code == 0
    with router.only(router.open_module(tmp_path / "module")):
        torch.testing.assert_close(package.attention(q, q, q), expected, rtol=0.02, atol=0.02)
