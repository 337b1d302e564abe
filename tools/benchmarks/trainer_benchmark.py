"""Measures a whole job in the `transformers` Trainer, on a card that is too small for it.

The job trains random weights of Qwen2.5-1.5B's shape in bf16, with AdamW and clipping. A batch is
4 padded rows of 341 to 1,024 tokens, and two batches make a step. The variants are:

  uncapped       the whole card
  checkpointing  the capped card, with gradient_checkpointing=True
  ferry          the capped card, with FerryCallback and no other change
  capped         the capped card alone, which should run out of memory; not run by default

Speed is measured with PyTorch's usual kernels, whose losses differ from run to run. A second,
shorter job of each variant has deterministic kernels, and its losses and gradient norms must equal
the uncapped job's.
"""

from __future__ import annotations

import argparse
import dataclasses
import gc
import json
import sys
import tempfile
import time
import traceback
from pathlib import Path
from typing import Any

import determinism
import torch
import transformers
import workloads

from ferry.integrations.transformers import FerryCallback

VARIANTS = ("uncapped", "checkpointing", "ferry", "capped")
ROWS, ACCUMULATION = 4, 2
SHAPE = {
    "vocab_size": 151936,
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
}
TINY_SHAPE = SHAPE | {
    "vocab_size": 512,
    "hidden_size": 48,
    "intermediate_size": 128,
    "num_hidden_layers": 3,
    "max_position_embeddings": 48,
}


@dataclasses.dataclass
class Job:
    """What one call of `Trainer.train` gave."""

    tokens_per_second: float = 0.0
    step_ms: list[float] = dataclasses.field(default_factory=list)
    losses: list[float] = dataclasses.field(default_factory=list)
    gradient_norms: list[float] = dataclasses.field(default_factory=list)
    peak_allocated_bytes: int = 0
    peak_reserved_bytes: int = 0
    # How often PyTorch's allocator had to empty its cache, which stalls the device.
    allocator_retries: int = 0
    stats: Any = None
    error: str | None = None


class Recorder(transformers.TrainerCallback):
    """Notes each step's time, loss and gradient norm. Logging has waited for the device."""

    def __init__(self, job: Job) -> None:
        self._job, self._last = job, 0.0

    def on_train_begin(self, *arguments: Any, **keywords: Any) -> None:
        self._last = time.perf_counter()

    def on_log(self, *arguments: Any, **keywords: Any) -> None:
        logs, now = keywords["logs"], time.perf_counter()
        if "loss" in logs:
            self._job.step_ms.append((now - self._last) * 1e3)
            self._job.losses.append(logs["loss"])
            self._job.gradient_norms.append(logs["grad_norm"])
            self._last = now


def make_rows(count: int, longest: int) -> list[torch.Tensor]:
    text, generator = workloads.text(), torch.Generator().manual_seed(0)
    lengths = torch.randint(longest // 3, longest + 1, (count,), generator=generator)
    starts = torch.randint(len(text) - longest, (count,), generator=generator)
    return [text[start : start + length] for start, length in zip(starts, lengths, strict=True)]


def collate(rows: list[torch.Tensor]) -> dict[str, torch.Tensor]:
    labels = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
    return {
        "input_ids": labels.clamp(min=0),
        "attention_mask": (labels >= 0).long(),
        "labels": labels,
    }


def make_trainer(
    variant: str, rows: list[torch.Tensor], folder: str, args: argparse.Namespace
) -> Any:
    on_gpu = args.device == "cuda"
    config = transformers.AutoConfig.for_model(
        "qwen2", tie_word_embeddings=True, use_cache=False, **args.shape
    )
    torch.manual_seed(0)
    with torch.device(args.device):
        model = transformers.AutoModelForCausalLM.from_config(  # type: ignore[no-untyped-call]
            config, dtype=torch.bfloat16 if on_gpu else torch.float32
        )
    settings = transformers.TrainingArguments(
        folder,
        num_train_epochs=1,
        per_device_train_batch_size=ROWS,
        gradient_accumulation_steps=ACCUMULATION,
        gradient_checkpointing=variant == "checkpointing",
        train_sampling_strategy="sequential",
        bf16=on_gpu,
        use_cpu=not on_gpu,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        remove_unused_columns=False,
    )
    trainer: Any = transformers.Trainer(model, settings, data_collator=collate, train_dataset=rows)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def prepare_card(variant: str, args: argparse.Namespace) -> None:
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.reset_accumulated_memory_stats()
    share = args.cap_gib * 2**30 / torch.cuda.get_device_properties().total_memory
    torch.cuda.set_per_process_memory_fraction(1.0 if variant == "uncapped" else min(share, 1.0))


def run_job(variant: str, steps: int, args: argparse.Namespace, profile: Path | None = None) -> Job:
    gc.collect()
    if args.device == "cuda":
        prepare_card(variant, args)
    job = Job()
    rows = make_rows(steps * ROWS * ACCUMULATION, args.shape["max_position_embeddings"])
    callback = FerryCallback(memory_limit=args.memory_limit, config=args.config)
    try:
        with tempfile.TemporaryDirectory() as folder:
            trainer = make_trainer(variant, rows, folder, args)
            if variant == "ferry":
                trainer.add_callback(callback)
            trainer.add_callback(Recorder(job))
            trainer.train()
        if steps > args.warmup:
            tokens = sum(len(row) for row in rows[args.warmup * ROWS * ACCUMULATION :])
            job.tokens_per_second = tokens / sum(job.step_ms[args.warmup :]) * 1e3
        if callback.runtime and profile:
            callback.runtime.write_profile(profile)
    except Exception as error:
        job.error = f"after {len(job.losses)} steps, {type(error).__name__}: {error}"
        traceback.print_exc(limit=-3)
    callback.close()
    job.stats = callback.runtime.stats() if callback.runtime else None
    if args.device == "cuda":
        job.peak_allocated_bytes = torch.cuda.max_memory_allocated()
        job.peak_reserved_bytes = torch.cuda.max_memory_reserved()
        job.allocator_retries = torch.cuda.memory_stats()["num_alloc_retries"]
    return job


def describe(job: Job) -> str:
    if job.error:
        return job.error[:600]
    line = f"{job.tokens_per_second:7.0f} tokens/s (first step {job.step_ms[0]:5.0f} ms)"
    if job.peak_allocated_bytes:
        line += (
            f"  peak {job.peak_allocated_bytes / 2**30:5.2f} GiB (reserved "
            f"{job.peak_reserved_bytes / 2**30:5.2f}, {job.allocator_retries} allocator retries)"
        )
    return line + describe_ferry(job)


def describe_ferry(job: Job) -> str:
    if not job.stats:
        return ""
    saved = job.stats["saved_tensors"]
    return (
        f"  recomputed {saved['recomputed_bytes'] / 1e9:.2f} GB, "
        f"offloaded {saved['offloaded_bytes'] / 1e9:.2f} GB, "
        f"pinned {job.stats['pinned_pool']['reserved_bytes'] / 1e9:.2f} GB"
    )


def won_back(jobs: dict[str, Job]) -> float | None:
    """The share of the speed that checkpointing loses which Ferry does not, if it loses any."""
    plain, checkpointing, ours = (
        jobs.get(name, Job()).tokens_per_second for name in ("uncapped", "checkpointing", "ferry")
    )
    if not (ours and plain > checkpointing > 0):
        return None
    return (ours - checkpointing) / (plain - checkpointing)


def check_losses(variants: list[str], args: argparse.Namespace) -> dict[str, bool]:
    """Whether each variant's deterministic job logs what the uncapped one does."""
    same = {}
    with determinism.deterministic_kernels():
        expected = run_job("uncapped", args.check_steps, args)
        for variant in variants:
            job = run_job(variant, args.check_steps, args)
            error = expected.error or job.error
            same[variant] = not error and (
                job.losses == expected.losses and job.gradient_norms == expected.gradient_norms
            )
            verdict = error or ("same losses" if same[variant] else "LOSSES DIFFER")
            print(f"  {variant:14s} {verdict[:600]}{describe_ferry(job)}", flush=True)
    return same


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("variants", nargs="*", default=list(VARIANTS[:3]), help="as above")
    add("--steps", type=int, default=14, help="measured optimizer steps")
    add("--warmup", type=int, default=5, help="earlier steps")
    add("--check-steps", type=int, default=6, help="of the deterministic jobs; 0 leaves them out")
    add("--cap-gib", type=float, default=23, help="the size of the capped card")
    add("--memory-limit", default="auto", help='for FerryCallback; "none" sets no limit')
    add("--config", default="", help="for FerryCallback")
    add("--tiny", action="store_true", help="shrinks the job; implied on the CPU, which has no cap")
    add("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--json", type=Path, default=Path("trainer.json"))
    add("--profile", type=Path, help="a file for Ferry's profile, which `ferryctl plan` reads")
    args = parser.parse_args()
    if unknown := [name for name in args.variants if name not in VARIANTS]:
        parser.error(f'there is no variant "{unknown[0]}"')
    if args.steps < 1 or args.warmup < 0 or args.check_steps < 0 or args.cap_gib <= 0:
        parser.error("--steps and --cap-gib are positive, and no count is negative")
    if args.device == "cuda" and torch.cuda.device_count() > 1:
        parser.error("the Trainer would use every GPU; choose one with CUDA_VISIBLE_DEVICES")
    args.shape = TINY_SHAPE if args.tiny or args.device == "cpu" else SHAPE
    if args.memory_limit == "none":
        args.memory_limit = None
    return args


def main() -> None:
    args = parse_arguments()
    # cuDNN's attention makes a new plan for each sequence length, which would swamp the step.
    torch.backends.cuda.enable_cudnn_sdp(False)
    device = torch.cuda.get_device_name() if args.device == "cuda" else "CPU"
    print(f"{args.steps} steps after {args.warmup}, on {device}", flush=True)
    jobs = {}
    for variant in args.variants:
        jobs[variant] = run_job(variant, args.warmup + args.steps, args, args.profile)
        print(f"  {variant:14s} {describe(jobs[variant])}", flush=True)
    if (share := won_back(jobs)) is not None:
        print(f"Ferry wins back {share:.0%} of the speed that checkpointing loses", flush=True)

    same: dict[str, bool] = {}
    finished = [name for name, job in jobs.items() if name != "uncapped" and not job.error]
    if args.check_steps and finished:
        print(f"{args.check_steps} steps with deterministic kernels", flush=True)
        same = check_losses(finished, args)
    report = {
        "device": device,
        "torch": torch.__version__,
        "command": sys.argv[1:],
        "won_back": share,
        "variants": {
            name: dataclasses.asdict(job) | {"same_losses": same.get(name)}
            for name, job in jobs.items()
        },
    }
    args.json.parent.mkdir(parents=True, exist_ok=True)
    args.json.write_text(json.dumps(report))
    failed = any(job.error for name, job in jobs.items() if name != "capped")
    sys.exit(failed or same.get("ferry") is False)


if __name__ == "__main__":
    main()
