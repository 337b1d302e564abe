"""Draws step time against memory saved, from the JSON of saved_tensors_benchmark.py."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

import specs
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

# A label, a colour and a marker. Ferry's curves are solid, and its peers' dashed.
_STYLES = {
    "attach": ("ferry.attach", "#000000", "o"),
    "attach+pinned=2GiB": ("ferry.attach, 2 GiB pinned", "#0072b2", "o"),
    "ferry": ("Ferry", "#56b4e9", "o"),
    "ferry+lossless": ("Ferry, compression", "#0072b2", "o"),
    "ferry+marks": ("Ferry, recompute functions", "#009e73", "o"),
    "ferry+lossless+marks": ("Ferry, compression and recompute functions", "#002b55", "o"),
    "ferry+checkpoint+offload": (
        "Gradient checkpointing, inputs offloaded by Ferry",
        "#7b3294",
        "P",
    ),
    "recompute": ("Gradient checkpointing", "#d55e00", "s"),
    "recompute+cpu": ("Gradient checkpointing, inputs on the CPU", "#e69f00", "s"),
    "selective": ("Selective checkpointing", "#8c564b", "X"),
    "compile": ("torch.compile, activation_memory_budget", "#009e73", "*"),
    "compile+checkpoint": ("torch.compile, every layer checkpointed", "#7b3294", "s"),
    "compile+own_offload": ("torch.compile, its own offloading", "#777777", "v"),
    "attach+compile": ("ferry.attach", "#000000", "o"),
    "attach+whole": ("ferry.attach, one graph", "#0072b2", "D"),
    "save_on_cpu": ("save_on_cpu", "#777777", "^"),
    "trl": ("TRL", "#cc79a7", "D"),
}
_PEER_COLOURS = ["#e69f00", "#8c564b", "#aaaa33", "#333333"]
_TIMES = [0.7, 0.8, 0.9, 1, 1.1, 1.25, 1.5, 2, 3, 4, 5, 7, 10, 15, 20]


_Curves = dict[str, list[tuple[float, float]]]


def _curves(workload: dict[str, Any], compiled: bool) -> _Curves:
    curves: _Curves = {}
    for row in workload["variants"]:
        (spec,) = specs.parse(row["variant"])
        is_against_eager = spec != spec.baseline and not spec.baseline.options
        if row["error"] or not is_against_eager or spec.is_compiled != compiled:
            continue
        saved = row["saved"]
        if saved is None:
            # The CPU has no allocator statistics, so the budget stands in for them.
            if row["budget_bytes"] is None:
                continue
            saved = 1 - row["budget_bytes"] / workload["activation_bytes"]
        curves.setdefault(row["family"], []).append((saved, row["time"]))
    return curves


def _draw_panel(axes: Axes, title: str, curves: _Curves, others: list[str]) -> None:
    for family, points in curves.items():
        if family not in _STYLES and family not in others:
            others.append(family)
        label, colour, marker = _STYLES.get(family) or (
            family.rpartition(":")[2],
            _PEER_COLOURS[others.index(family) % len(_PEER_COLOURS)],
            "v",
        )
        line = "-" if family.startswith(("ferry", "attach")) else "--"
        saved, time = zip(*sorted(points), strict=True)
        axes.plot(saved, time, line, color=colour, marker=marker, markersize=5, label=label)
    axes.axhline(1, color="black", linewidth=0.6)
    axes.set_title(title, fontsize=10, parse_math=False)
    axes.set_xlabel("Activation memory saved")
    axes.set_xlim(-0.02, 1.02)
    axes.set_yscale("log")
    axes.xaxis.set_major_formatter(ticker.PercentFormatter(1))
    axes.yaxis.set_major_locator(ticker.FixedLocator(_TIMES))
    axes.yaxis.set_minor_locator(ticker.NullLocator())
    axes.yaxis.set_major_formatter("{x:g}x")
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def draw(report: dict[str, Any], path: Path) -> None:
    panels = [
        (f"{workload['title']}\n{kind}", curves)
        for workload in report["workloads"]
        for kind in ("Eager", "Compiled")
        if (curves := _curves(workload, kind == "Compiled"))
    ]
    figure = Figure(figsize=(1.5 + 4.5 * len(panels), 5), layout="constrained")
    others: list[str] = []
    legend: dict[str, Any] = {}
    grid = figure.subplots(1, max(len(panels), 1), sharey="all", squeeze=False)
    for axes, (title, curves) in zip(grid[0], panels, strict=False):
        _draw_panel(axes, title, curves, others)
        handles, labels = axes.get_legend_handles_labels()
        legend.update(zip(labels, handles, strict=True))
    figure.axes[0].set_ylabel("Step time over the plain eager step")
    figure.suptitle(f"{report['device']}, PyTorch {report['torch']}", fontsize=10)
    figure.legend(
        list(legend.values()),
        list(legend),
        loc="outside lower center",
        ncols=1 + len(panels),
        frameon=False,
        fontsize=9,
    )
    figure.savefig(path, dpi=130, facecolor="white")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("image", type=Path, help="a .png or .svg file to write")
    args = parser.parse_args()
    draw(json.loads(args.json.read_text()), args.image)


if __name__ == "__main__":
    main()
