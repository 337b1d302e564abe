"""Runs a frozen Llama forward, and backward to its input, with a quarter of its weights' size.

The bound is the larger of the time with every weight resident and the time that the bytes which
Ferry moved take on the link. `accelerate.cpu_offload` is measured too if it is installed.
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import importlib
import importlib.util
import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

import ferry

_Step = Callable[[torch.Tensor], list[torch.Tensor]]


def llama(layers: int, width: int, device: torch.device) -> Any:
    """With a width of 4096, the layers of Llama-3-8B."""
    config = transformers.AutoConfig.for_model(
        "llama",
        vocab_size=256,
        hidden_size=width,
        intermediate_size=width * 7 // 2,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=8192,
    )
    torch.manual_seed(0)
    with device:
        model = transformers.AutoModel.from_config(config)  # type: ignore[no-untyped-call]
    return model.bfloat16().requires_grad_(False)


def stepper(model: Any, context: Callable[[], Any] = contextlib.nullcontext) -> _Step:
    def step(x: torch.Tensor) -> list[torch.Tensor]:
        x = x.detach().requires_grad_()
        with context():
            out = model(inputs_embeds=x, use_cache=False).last_hidden_state
        return [out.detach(), *torch.autograd.grad(out, x, x.detach())]

    return step


def seconds(
    call: Callable[..., object], x: torch.Tensor, device: torch.device, calls: int = 1
) -> float:
    """The mean time of so many calls in a row, from an idle device to an idle device."""
    torch.get_device_module(device).synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        call(x)
    torch.get_device_module(device).synchronize()
    return (time.perf_counter() - start) / calls


def link_rate(device: torch.device) -> float:
    """Bytes a second of a plain copy from pinned memory."""
    cuda = device.type == "cuda"
    host = torch.zeros(1 << (30 if cuda else 20), dtype=torch.uint8, pin_memory=cuda)
    target = torch.empty_like(host, device=device)
    return host.nbytes / min(seconds(target.copy_, host, device) for _ in range(4))


def extra_peak(step: _Step, x: torch.Tensor) -> int:
    """The most device memory that a step takes, beyond what is there between steps."""
    if not x.is_cuda:
        return 0
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    step(x)
    return torch.cuda.max_memory_allocated() - before


def identical(steps: dict[str, _Step], x: torch.Tensor) -> dict[str, bool]:
    """Whether each variant, the resident one included, repeats the resident one's bits."""
    torch.use_deterministic_algorithms(True)
    try:
        wanted = steps["resident"](x)
        return {name: all(map(torch.equal, step(x), wanted)) for name, step in steps.items()}
    finally:
        torch.use_deterministic_algorithms(False)


class Variants:
    """One model, resident and offloaded in each way."""

    def __init__(self, args: argparse.Namespace, layers: int, device: torch.device) -> None:
        model = llama(layers, args.width, device)
        self.weights = sum(param.nbytes for param in model.layers.parameters())
        self.budget = self.weights // 4
        config = {
            "residency": {"device_budget": str(self.budget)},
            "saved_tensors": {"device_budget": args.saved_budget},
        }
        if args.piece_size:
            config["transfer"] = {"piece_size": args.piece_size}
        self.runtime = ferry.Runtime(config, device)
        streamed = copy.deepcopy(model)
        self.slots = self.runtime.stream_weights(streamed.layers).num_slots
        self.steps = {
            "resident": stepper(model),
            "ferry": stepper(streamed),
            "ferry + saved tensors": stepper(streamed, self.runtime.saved_tensors),
        }
        self.standing = dict.fromkeys(self.steps, self.budget) | {"resident": self.weights}
        if not args.no_accelerate and importlib.util.find_spec("accelerate"):
            cpu_offload = importlib.import_module("accelerate").cpu_offload
            # Pinned weights are its best case, and a copy that does not block makes them.
            state = {k: v.to("cpu", non_blocking=True) for k, v in model.state_dict().items()}
            offloaded = cpu_offload(copy.deepcopy(model), device, state_dict=state)
            self.steps["accelerate"] = stepper(offloaded)
            self.standing["accelerate"] = 0

    def measure(self, x: torch.Tensor, repeats: int, calls: int, rate: float) -> dict[str, Any]:
        same = identical(self.steps, x)
        self.runtime.reset_peaks()
        peaks = {name: extra_peak(step, x) for name, step in self.steps.items()}
        times: dict[str, list[float]] = {name: [] for name in self.steps}
        moved = 0
        for _ in range(repeats):
            for name, step in self.steps.items():
                before = self.runtime.stats()["residency"]["fetched_bytes"]
                times[name].append(seconds(step, x, x.device, calls))
                if name == "ferry":
                    moved = (self.runtime.stats()["residency"]["fetched_bytes"] - before) // calls
        stats = self.runtime.stats()
        return {
            "weights_bytes": self.weights,
            "slots": self.slots,
            "moved_bytes": moved,
            "link_s": moved / rate,
            "transfer": stats["transfer"],
            "peak_weight_bytes": stats["residency"]["peak_device_bytes"],
            "peak_saved_bytes": stats["saved_tensors"]["peak_device_bytes"],
            "variants": {
                name: {
                    "step_s": statistics.median(times[name]),
                    "peak_bytes": self.standing[name] + peaks[name],
                    "identical": same[name],
                }
                for name in self.steps
            },
        }


def report(case: dict[str, Any], saved_budget: str) -> None:
    compute = case["variants"]["resident"]["step_s"]
    bound = max(compute, case["link_s"])
    print(
        f"\n{case['layers']} layers, {case['batch']} tokens, {case['slots']} slots: compute "
        f"{compute * 1e3:.1f} ms, link {case['link_s'] * 1e3:.1f} ms for "
        f"{case['moved_bytes'] / 1e9:.2f} GB\n  peaks: weights {case['peak_weight_bytes']} B of "
        f"{case['weights_bytes'] // 4}, saved tensors {case['peak_saved_bytes']} B of "
        f"{saved_budget}"
    )
    for name, variant in case["variants"].items():
        print(
            f"  {name:22}{variant['step_s'] * 1e3:8.1f} ms {variant['step_s'] / bound:6.3f}x the "
            f"bound {variant['peak_bytes'] / 1e9:6.2f} GB  identical: {variant['identical']}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[8])
    parser.add_argument("--width", type=int, default=4096)
    parser.add_argument("--batches", nargs="+", default=["2x8192", "1x256"])
    parser.add_argument("--saved-budget", default="8GiB", help="for the variant with both")
    parser.add_argument("--piece-size", help="for transfer.piece_size")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--steps", type=int, default=2, help="run in a row for each timing")
    parser.add_argument("--no-accelerate", action="store_true")
    parser.add_argument("--json", type=Path, help="where to write the results")
    args = parser.parse_args()
    device = ferry.Runtime().device
    name = torch.cuda.get_device_name() if device.type == "cuda" else "the CPU"
    rate = link_rate(device)
    print(f"{name}, link {rate / 1e9:.1f} GB/s")
    cases = []
    for layers in args.layers:
        variants = Variants(args, layers, device)
        for batch in args.batches:
            rows, length = map(int, batch.split("x"))
            x = torch.randn(rows, length, args.width, device=device, dtype=torch.bfloat16)
            cases.append(
                {"layers": layers, "batch": batch}
                | variants.measure(x, args.repeats, args.steps, rate)
            )
            report(cases[-1], args.saved_budget)
            if args.json:
                results = {"device": name, "link_bytes_per_s": rate, "cases": cases}
                args.json.write_text(json.dumps(results, indent=2))
    ours = ("ferry", "ferry + saved tensors")
    if not all(case["variants"][name]["identical"] for case in cases for name in ours):
        sys.exit("streaming changed a result")


if __name__ == "__main__":
    main()
