"""Measures whole training steps with optimizer state, gradients and weights off the GPU.

A step is some passes over 8,192 tokens each, and then fused AdamW with bf16 state. The cases are:

  clipped      8 layers of Llama-3-8B, 4 passes and global clipping, by rt.offload_optimizer
  in_backward  the same with 1 pass and no clipping, by update_in_backward
  full         all of Llama-3-8B, 4 passes, on a card capped at 24 GB, by ferry.attach alone
  lora         rank-16 adapters on that model, 1 pass, capped at 12 GB, by ferry.attach alone

The first two also run FSDP2's CPU offload, and if they are installed torchao's CPUOffloadOptimizer
and DeepSpeed's ZeRO-Offload.
The last two compute the loss in checkpointed chunks, as trainers for small cards do. With --check,
the weights after so many steps with deterministic kernels must be those of the resident run.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import gc
import importlib
import importlib.util
import json
import os
import statistics
import sys
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import determinism
import torch
import transformers
import workloads
from torch.distributed import fsdp
from torch.utils.checkpoint import checkpoint

import ferry

LOSS_CHUNKS = 8
RIVALS = ("torchao", "fsdp2", "deepspeed")


@dataclasses.dataclass(frozen=True)
class Case:
    layers: int
    vocabulary: int
    passes: int
    variants: tuple[str, ...]  # The first is the baseline.
    clips: bool = False
    cap_bytes: float = 0
    lora_rank: int = 0


CASES = {
    "clipped": Case(8, 256, 4, ("resident", "ferry", *RIVALS), clips=True),
    "in_backward": Case(8, 256, 1, ("resident", "ferry", *RIVALS)),
    "full": Case(32, 128256, 4, ("attached", "ferry"), cap_bytes=24e9),
    "lora": Case(32, 128256, 1, ("checkpointing", "ferry"), cap_bytes=12e9, lora_rank=16),
}


@dataclasses.dataclass
class Row:
    step_ms: float = 0.0
    first_step_ms: float = 0.0
    peak_bytes: int = 0
    # For each step.
    uploaded_bytes: float = 0.0
    downloaded_bytes: float = 0.0
    same_weights: bool | None = None
    stats: Any = None
    error: str | None = None


class Model(torch.nn.Module):
    def __init__(self, case: Case, tiny: bool) -> None:
        super().__init__()
        width = 64 if tiny else 4096
        config = transformers.AutoConfig.for_model(
            "llama",
            vocab_size=256 if tiny else case.vocabulary,
            hidden_size=width,
            intermediate_size=width * 7 // 2,
            num_hidden_layers=case.layers // 4 if tiny else case.layers,
            num_attention_heads=width // 16 if tiny else 32,
            num_key_value_heads=1 if tiny else 8,
            use_cache=False,
        )
        self.llama = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)  # type: ignore[no-untyped-call]
        if case.lora_rank:
            peft = importlib.import_module("peft")
            adapters = peft.LoraConfig(r=case.lora_rank, target_modules="all-linear")
            peft.get_peft_model(self.llama, adapters, autocast_adapter_dtype=False)

    def _loss(self, hidden: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        logits = self.llama.lm_head(hidden).float()
        return torch.nn.functional.cross_entropy(logits, targets) / LOSS_CHUNKS

    def forward(self, tokens: torch.Tensor) -> Any:
        hidden = self.llama.model(tokens[None, :-1]).last_hidden_state[0]
        chunks = zip(hidden.chunk(LOSS_CHUNKS), tokens[1:].chunk(LOSS_CHUNKS), strict=True)
        return sum(checkpoint(self._loss, *chunk, use_reentrant=False) for chunk in chunks)


class Job:
    def __init__(self, case: Case, variant: str, args: argparse.Namespace) -> None:
        self.case, self.device, self.steps = case, torch.device(args.device), 0
        self.length = 32 if args.tiny else 8192
        self.tokens = workloads.text()[: 256 * self.length].to(self.device)
        torch.manual_seed(0)
        with self.device:
            self.model = Model(case, args.tiny).train()
        if variant == "checkpointing":
            self.model.llama.gradient_checkpointing_enable({"use_reentrant": False})
        if variant == "fsdp2":
            _shard(self.model)
        self.trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        if variant == "torchao":
            offloading = importlib.import_module("torchao.optim").CPUOffloadOptimizer
            self.optimizer = offloading(self.trained, torch.optim.AdamW, lr=1e-5, fused=True)
        else:
            self.optimizer = torch.optim.AdamW(self.trained, 1e-5, fused=True)
        # torchao cannot clip, and so does less than the others.
        self.clips = case.clips and variant != "torchao"
        self.runtime = None
        self.engine = _zero_offload(self.model, case) if variant == "deepspeed" else None
        if variant == "attached":
            ferry.attach(self.model)
        elif variant == "ferry" and case.cap_bytes:
            self.runtime = self._attach_to_a_small_card()
        elif variant == "ferry":
            self.runtime = ferry.Runtime(device=self.device)
            passes = 0 if case.clips else case.passes
            self.runtime.offload_optimizer(self.optimizer, update_in_backward=passes)

    def _attach_to_a_small_card(self) -> ferry.Runtime:
        """The model was made on the large card only because that is quick."""
        _leave_group()  # In a distributed job, Ferry would stream only frozen weights.
        ferry.Runtime(device=self.device).move(self.model, "pinned")
        _cap(self.device, self.case.cap_bytes)
        handle = ferry.attach(self.model, self.optimizer)
        with torch.no_grad():
            self.model(self.tokens[: 8 * LOSS_CHUNKS + 1])
        return handle.runtime

    def step(self) -> float:
        """Returns its time in milliseconds. Copies that it leaves under way slow the next one."""
        start = time.perf_counter()
        for index in range(self.case.passes):
            first = (self.steps * self.case.passes + index) * self.length
            tokens = self.tokens[first : first + self.length + 1]
            if self.engine is None:
                self.model(tokens).backward()
            else:
                self.engine.backward(self.engine(tokens))
                self.engine.step()
        if self.engine is None:
            self._update()
        self.steps += 1
        if self.device.type == "cuda":
            torch.cuda.current_stream().synchronize()
        return (time.perf_counter() - start) * 1e3

    def _update(self) -> None:
        if self.clips:
            torch.nn.utils.clip_grad_norm_(self.trained, 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def traffic(self) -> list[int]:
        transfer = self.runtime.stats()["transfer"] if self.runtime else None
        return [transfer[way]["bulk_bytes"] if transfer else 0 for way in ("upload", "download")]

    def checksums(self) -> list[list[int]]:
        """Two copies of the largest model would not fit."""
        words = (w.detach().to(self.device).view(torch.int16).flatten() for w in self.trained)
        return [[int(w[i::7].sum(dtype=torch.int64)) for i in range(7)] for w in words]


def _start_one_rank() -> None:
    if not torch.distributed.is_initialized():
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
        store = torch.distributed.HashStore()  # type: ignore[attr-defined]
        torch.distributed.init_process_group(backend, store=store, rank=0, world_size=1)


def _leave_group() -> None:
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def _zero_offload(model: Model, case: Case) -> Any:
    _start_one_rank()
    os.environ.setdefault("LOCAL_RANK", "0")
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": case.passes,
        "gradient_clipping": float(case.clips),
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-5}},
        "zero_optimization": {
            "stage": 2,
            "overlap_comm": True,
            "offload_optimizer": {"device": "cpu", "pin_memory": True},
        },
    }
    deepspeed = importlib.import_module("deepspeed")
    return deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]


def _shard(model: Model) -> None:
    _start_one_rank()
    for part in (*model.llama.model.layers, model):
        fsdp.fully_shard(part, offload_policy=fsdp.CPUOffloadPolicy(torch.cuda.is_available()))


def _cap(device: torch.device, size: float) -> None:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        total = torch.cuda.get_device_properties().total_memory
        torch.cuda.set_per_process_memory_fraction(min(size / total, 1.0))
        torch.cuda.reset_peak_memory_stats()


@contextlib.contextmanager
def _noting_errors(row: Row, args: argparse.Namespace) -> Iterator[None]:
    _cap(torch.device(args.device), float("inf"))
    try:
        yield
    except Exception as error:
        row.error = f"{type(error).__name__}: {error}"
        traceback.print_exc(limit=-3)


def measure(case: Case, variant: str, args: argparse.Namespace) -> Row:
    row = Row()
    with _noting_errors(row, args):
        job = Job(case, variant, args)
        row.first_step_ms = job.step()
        # Plans come after a few passes.
        while job.steps < 2 or (case.cap_bytes and job.steps * case.passes < 8):
            job.step()
        before = job.traffic()
        row.step_ms = statistics.median(job.step() for _ in range(args.steps))
        row.uploaded_bytes, row.downloaded_bytes = (
            (now - then) / args.steps for now, then in zip(job.traffic(), before, strict=True)
        )
        row.peak_bytes = torch.cuda.max_memory_allocated() if args.device == "cuda" else 0
        row.stats = job.runtime.stats() if job.runtime else None
    return row


def check(case: Case, row: Row, args: argparse.Namespace) -> None:
    results = []
    for variant in case.variants[:2]:
        with _noting_errors(row, args), determinism.deterministic_kernels():
            job = Job(case, variant, args)
            for _ in range(args.check):
                job.step()
            _cap(job.device, float("inf"))
            results.append(job.checksums())
            del job
    row.same_weights = len(results) == 2 and results[0] == results[1]


def describe(row: Row, baseline: Row) -> str:
    if row.error:
        return row.error[:600]
    line = (
        f"{row.step_ms:7.0f} ms {row.step_ms / (baseline.step_ms or float('nan')):6.3f}x  "
        f"(first {row.first_step_ms:.0f})  peak {row.peak_bytes / 1e9:5.1f} GB"
    )
    if not row.stats:
        return line
    link = row.stats["transfer"]["upload"]["bytes_per_second"]
    return (
        f"{line}  up {row.uploaded_bytes / 1e9:.1f} GB at {link / 1e9:.0f} GB/s, down "
        f"{row.downloaded_bytes / 1e9:.1f} GB, pinned "
        f"{row.stats['pinned_pool']['reserved_bytes'] / 1e9:.1f} GB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("cases", nargs="+", choices=CASES)
    add("--steps", type=int, default=3, help="measured steps")
    add("--check", type=int, default=10, help="steps of the check; 0 leaves it out")
    add("--skip", nargs="+", default=[], help="variants to leave out")
    add("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--json", type=Path, default=Path("optimizer.json"))
    args = parser.parse_args()
    args.tiny = args.device == "cpu"
    print(torch.cuda.get_device_name() if args.device == "cuda" else "CPU", flush=True)
    report: dict[str, dict[str, Row]] = {}
    # DeepSpeed cannot join a second group, so the cases with rivals come first.
    for name in filter(args.cases.__contains__, CASES):
        case, rows = CASES[name], report.setdefault(name, {})
        for variant in case.variants:
            is_extra = variant in ("torchao", "deepspeed")
            missing = is_extra and (args.tiny or not importlib.util.find_spec(variant))
            if variant not in args.skip and not missing:
                rows[variant] = measure(case, variant, args)
                line = describe(rows[variant], rows.get(case.variants[0], Row()))
                print(f"{name:12s}{variant:14s}{line}", flush=True)
        if args.check and "ferry" in rows:
            check(case, rows["ferry"], args)
            print(f"{name:12s}same weights: {rows['ferry'].same_weights}", flush=True)
        args.json.write_text(json.dumps(report, default=dataclasses.asdict))
    _leave_group()
    ours = [rows["ferry"] for rows in report.values() if "ferry" in rows]
    sys.exit(any(row.error or row.same_weights is False for row in ours))


if __name__ == "__main__":
    main()
