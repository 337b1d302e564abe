"""Measures step time against memory saved, for Ferry and its peers, in one process.

"Saved" is the fall in peak allocated device memory, as a share of the distinct activations.
"Time" is the step's time over that with no hooks. The variants take turns, round after round.
Ferry's rows also give their time over that of the fastest rival of the run that saves as much,
or up to 3 points less. Only compiled rows have compiled rivals.
"""

from __future__ import annotations

import argparse
import dataclasses
import gc
import importlib.util
import json
import sys
import time
import traceback
from pathlib import Path
from typing import Any

import specs
import torch
import workloads
from comparison import Comparison
from specs import Spec
from workloads import RECIPES, TINY_RECIPES, Recipe

DEFAULT_VARIANTS = [
    "ferry",
    "ferry=0.75,0.5,0.12",
    "ferry=0.65,0.47,0.12+lossless",
    "ferry=0.4,0.2+lossless+marks",
    "recompute=2,4,all",
    "selective=1,2",
    "save_on_cpu",
]
TABLE_VARIANTS = ["rivals", "attach=0.5,ckpt"]
TABLE_EXTRAS = {"L": ["attach=0.8,0.9,fits", "attach=0.8+pinned=2GiB"], "G": ["attach=fits"]}


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=specs.HELP,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("variants", nargs="*", help="as below; W/VARIANT runs on workload W alone")
    add("--workloads", help=f"of {', '.join(RECIPES)} (default: L,G; tiny without a GPU)")
    add(
        "--table",
        action="store_true",
        help="adds the eager rivals and ferry.attach at several limits, by default on all "
        "workloads",
    )
    add("--tiny", action="store_true", help="shrinks the workloads; implied on the CPU")
    add(
        "--quick",
        action="store_true",
        help="2 rounds of 2 steps, after a fifth of the training, unless other flags say otherwise",
    )
    add(
        "--peer",
        action="append",
        default=[],
        metavar="MODULE:CALLABLE[=F,...]",
        help="adds a peer. At each step it is called for a context manager, with as many of the "
        "parameters and the budget in bytes as it takes",
    )
    add("--rounds", type=int, help="turns of each variant (default: 4); more on G and ViT")
    add("--steps-per-turn", type=int, help="measured steps in a turn (default: by workload)")
    add("--pairs", type=int, help="steps in alternation with the rival (default: as in all turns)")
    add(
        "--warmup",
        type=int,
        help="earlier steps, from which Ferry learns (default: 4; 8 for attach and +auto, "
        "and 12 if those are compiled)",
    )
    add("--group", type=int, default=6, help="variants that take turns, and so pin memory, at once")
    add("--training-steps", type=int, help="overrides how long language models are trained first")
    add("--no-check", dest="check", action="store_false", help="does not compare gradients")
    add("--config", type=json.loads, default={}, help="further config for Ferry, as JSON")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add("--json", type=Path, default=Path("saved_tensors.json"))
    add("--chart", type=Path, help="an image to draw; chart.py draws it from the JSON too")
    add("--traces", type=Path, help="a folder for Ferry's timelines")
    add(
        "--profiles",
        type=Path,
        help="a folder for Ferry's statistics, and its profiles, which `ferryctl plan` reads",
    )
    return parser


def choose_specs(args: argparse.Namespace) -> dict[str, list[Spec]]:
    """The variants of each workload."""
    default = ",".join(TINY_RECIPES) if args.table else "tiny" if args.device == "cpu" else "L,G"
    chosen: dict[str, list[Spec]] = {name: [] for name in (args.workloads or default).split(",")}
    if unknown := [name for name in chosen if name not in RECIPES]:
        raise ValueError(f"there is no workload {unknown[0]}")
    texts = list(args.variants)
    if args.table:
        texts += TABLE_VARIANTS
        texts += [f"{name}/{text}" for name in chosen for text in TABLE_EXTRAS.get(name, [])]
    texts = texts or DEFAULT_VARIANTS + ["trl"] * bool(importlib.util.find_spec("trl"))
    for text in [*texts, *args.peer]:
        only, _, text = text.rpartition("/")
        if only and only not in chosen:
            raise ValueError(f"{only} is not among the workloads")
        for name in [only] if only else chosen:
            chosen[name] += specs.parse(text)
    return chosen


def parse_arguments() -> argparse.Namespace:
    parser = make_parser()
    args = parser.parse_intermixed_args()
    if args.rounds is None:
        args.rounds = 2 if args.quick else 4
    if args.steps_per_turn is None and args.quick:
        args.steps_per_turn = 2
    for flag, least in {
        "rounds": 1,
        "steps-per-turn": 1,
        "pairs": 1,
        "group": 1,
        "warmup": 2,
    }.items():
        value = getattr(args, flag.replace("-", "_"))
        if value is not None and value < least:
            parser.error(f"--{flag} is at least {least}")
    try:
        args.specs = choose_specs(args)
    except ValueError as error:
        parser.error(str(error))
    return args


def choose_recipe(name: str, args: argparse.Namespace) -> Recipe:
    recipe = RECIPES[name]
    if args.tiny or args.device == "cpu":
        recipe = TINY_RECIPES.get(name, recipe)
    steps = args.training_steps
    if steps is None:
        steps = recipe.training_steps // 5 if args.quick else recipe.training_steps
    return dataclasses.replace(recipe, training_steps=steps)


def run_workload(name: str, args: argparse.Namespace, report: dict[str, Any]) -> bool:
    """Prints the workload's rows and adds them to the report. Returns whether all went well."""
    start = time.perf_counter()
    recipe = choose_recipe(name, args)
    comparison = Comparison(name, workloads.build(recipe, torch.device(args.device)), args)
    size = comparison.activation_bytes
    print(f"{name}: {recipe.title}; {size / 1e9:.2f} GB of activations", flush=True)
    rows: list[dict[str, Any]] = []
    report["workloads"].append(
        {"name": name, "title": recipe.title, "activation_bytes": size, "variants": rows}
    )
    passed = True
    for group in specs.in_groups(args.specs[name] or [Spec("none")], args.group):
        printed = {row["variant"] for row in rows}
        for result in comparison.run_group(group):
            # Each group measures its baseline again.
            if result.variant not in printed or result.error:
                print(result.describe(), flush=True)
            rows.append(dataclasses.asdict(result))
            # A peer's differing gradients are a finding. Ferry's are a failure.
            ours = result.family.startswith(("ferry", "attach"))
            passed &= result.error is None and not (ours and result.gradients_equal is False)
        args.json.write_text(json.dumps(report))
    print(f"  {name} took {time.perf_counter() - start:.0f} s", flush=True)
    return passed


def main() -> None:
    args = parse_arguments()
    device = torch.device(args.device)
    report: dict[str, Any] = {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU",
        "torch": torch.__version__,
        "command": sys.argv[1:],
        "workloads": [],
    }
    for folder in filter(None, [args.json.parent, args.profiles, args.traces]):
        folder.mkdir(parents=True, exist_ok=True)
    passed = True
    for name in args.specs:
        try:
            passed &= run_workload(name, args, report)
        except Exception as error:
            traceback.print_exc(limit=-3)
            print(f"{name}: {type(error).__name__}: {error}", flush=True)
            passed = False
        gc.collect()
    if args.chart:
        importlib.import_module("chart").draw(report, args.chart)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
