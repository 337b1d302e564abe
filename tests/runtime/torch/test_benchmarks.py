"""The benchmarks' rows and verdicts, at their tiny sizes. No test here looks at a speed."""

import importlib
import json
import subprocess
import sys

import pytest
from helpers import ROOT

pytestmark = pytest.mark.no_sim("the benchmarks choose their own device")
FOLDER = ROOT / "tools/benchmarks"


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    return importlib.import_module


def benchmark(name, tmp_path, *arguments, status=0):
    command = [sys.executable, FOLDER / name, f"--json={tmp_path}/report.json", *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == status, result.stdout + result.stderr
    return json.loads((tmp_path / "report.json").read_text())


def freed(row):
    stats = row["stats"]["saved_tensors"]
    return stats["recomputed_bytes"] + stats["offloaded_bytes"]


def test_every_workload_gives_equal_gradients(tmp_path):
    pytest.importorskip("peft")
    names = ["L", "LoRA", "G", "MoE", "ViT", "ResNet"]
    variants = ["rivals", "attach=ckpt", "L/attach=0.5+pinned=64MiB", "L/ferry=0.3+auto"]
    options = ["--device=cpu", "--rounds=1", f"--profiles={tmp_path}/new"]
    report = benchmark(
        "saved_tensors_benchmark.py",
        tmp_path,
        f"--workloads={','.join(names)}",
        *variants,
        *options,
    )
    assert [workload["name"] for workload in report["workloads"]] == names
    for workload in report["workloads"]:
        rows = {row["variant"]: row for row in workload["variants"]}
        assert len(rows) >= 7 and all(row["gradients_equal"] for row in rows.values())
        attached = rows["attach=ckpt"]
        assert 0.3 < attached["target"] < 1 and freed(attached) > 0
        stem = tmp_path / "new" / f"{workload['name']}_attach_ckpt"
        assert json.loads(stem.with_suffix(".stats.json").read_text()) == attached["stats"]
        assert stem.with_suffix(".pb").stat().st_size > 0


def test_a_failing_variant_costs_no_other_row(tmp_path):
    variants = ["attach=0.5+pinned=plenty", "attach=0.5", "--device=cpu", "--quick"]
    report = benchmark("saved_tensors_benchmark.py", tmp_path, *variants, status=1)
    rows = {row["variant"]: row for row in report["workloads"][0]["variants"]}
    assert "plenty" in rows["attach=0.5+pinned=plenty"]["error"]
    assert rows["attach=0.5"]["gradients_equal"]


@pytest.mark.parametrize(
    ("saved", "target", "rival"),
    [
        (0.0, None, "none"),
        (0.5, 0.5, "selective"),
        (0.7, 0.5, "selective"),
        (0.4, 0.8, "selective"),
        (0.7, None, "all"),
        (0.9, 0.9, None),
    ],
)
def test_the_rival_is_the_fastest_that_saves_as_much(load, saved, target, rival):
    row = load("measurements").Measurement
    points = {"none": (0, 1), "half": (0.5, 1.2), "selective": (0.48, 1.1), "all": (0.8, 1.3)}
    rivals = [row(name, name, saved=s, time=t) for name, (s, t) in points.items()]
    ours = row("attach", "attach", saved=saved, target=target, time=1.05)
    chosen = ours.choose_rival([*rivals, row("failed", "failed", error="out of memory")])
    assert (chosen and chosen.variant) == rival


def test_the_time_over_the_rival_is_the_median_ratio_of_their_steps(load):
    ours = load("measurements").Measurement("attach", "attach")
    ours.relate_to_rival("all", [(3, 4), (10, 5), (8, 16)])
    assert (ours.rival, ours.time_over_rival) == ("all", 0.75)


def test_the_rival_runs_again_in_alternation_with_ferry(load, monkeypatch, tmp_path):
    program, comparison = load("saved_tensors_benchmark"), load("comparison").Comparison
    savings = {"none": 0, "recompute=half": 0.4, "recompute=all": 0.8, "attach=0.6": 0.6}
    warm_up, step, steps = comparison._warm_up, comparison._step, []

    def warm_up_with_a_peak(self, variant, result):
        warm_up(self, variant, result)
        result.peak_allocated_bytes = (2 - savings[result.variant]) * self.activation_bytes

    def noted_step(self, variant, number):
        steps.append(str(variant.spec))
        return step(self, variant, number)

    monkeypatch.setattr(comparison, "_warm_up", warm_up_with_a_peak)
    monkeypatch.setattr(comparison, "_step", noted_step)
    options = ["--device=cpu", "--pairs=3", "--no-check", f"--json={tmp_path}/r.json"]
    monkeypatch.setattr(sys, "argv", ["benchmark", "recompute=half,all", "attach=0.6", *options])
    report = {"workloads": []}
    assert program.run_workload("tiny", program.parse_arguments(), report)
    *_, baseline, ours = report["workloads"][0]["variants"]
    assert (baseline["variant"], ours["rival"]) == ("none", "recompute=all")
    assert steps[-6:] == ["attach=0.6", "recompute=all"] * 3
    assert len(ours["rival_pairs_ms"]) == 3
    assert ours["time_over_rival"] > 0


def test_rivals_run_first_and_each_attach_alone(load):
    specs = load("specs")
    texts = ["attach=ckpt,0.5", "ferry=0.5", "selective=1", "ferry=0.5"]
    groups = specs.in_groups([spec for text in texts for spec in specs.parse(text)], 2)
    assert [" ".join(map(str, group)) for group in groups] == [
        "selective=1 recompute=all",
        "ferry=0.5",
        "attach=ckpt",
        "attach=0.5",
    ]


@pytest.mark.parametrize(
    "text", ["attach", "attach=1.5", "attach=0.5+marks", "ferry+pinned", "ferry+cpu", "none+auto"]
)
def test_a_misspelt_variant_is_refused(load, text):
    with pytest.raises(ValueError, match=r"takes|has no option"):
        load("specs").parse(text)


def test_the_trainer_benchmark_compares_losses(tmp_path):
    pytest.importorskip("accelerate")
    limit = ["--memory-limit=none", '--config=saved_tensors { device_budget: "0" }']
    steps = ["--steps=2", "--warmup=1", "--check-steps=2"]
    jobs = benchmark("trainer_benchmark.py", tmp_path, "--device=cpu", *limit, *steps)["variants"]
    assert [len(job["losses"]) for job in jobs.values()] == [3, 3, 3]
    assert jobs["checkpointing"]["same_losses"] and jobs["ferry"]["same_losses"]
    assert freed(jobs["ferry"]) > 0


def test_offloaded_optimizers_end_with_the_resident_weights(tmp_path):
    pytest.importorskip("peft")
    cases = ["clipped", "in_backward", "lora"]
    options = ["--device=cpu", "--steps=1", "--check=3", "--skip=fsdp2"]
    report = benchmark("optimizer_benchmark.py", tmp_path, *cases, *options)
    assert all(report[case]["ferry"]["same_weights"] for case in cases)
    assert all(report[case]["ferry"]["downloaded_bytes"] > 0 for case in cases[:2])
