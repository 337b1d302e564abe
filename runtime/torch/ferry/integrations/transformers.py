"""Ferry for the `transformers` Trainer and the trainers built on it, such as TRL's."""

from __future__ import annotations

from typing import Any

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.training_args import ParallelMode

from ferry.errors import InvalidArgumentError
from ferry.integrations._callback import AttachingCallback

__all__ = ["FerryCallback"]


class FerryCallback(AttachingCallback, TrainerCallback):
    """Runs `ferry.attach` on the Trainer's model for the length of `train()`.

        Trainer(model, args, callbacks=[FerryCallback()], ...)

    The Trainer tells callbacks nothing when `train()` raises. Ferry then stays attached until the
    next `train()` or `close()`.
    """

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if args.parallel_mode == ParallelMode.NOT_DISTRIBUTED:
            raise InvalidArgumentError(
                f"the Trainer would spread this process over {args.n_gpu} GPUs with "
                "nn.DataParallel, and Ferry manages one GPU for each process; launch with "
                "torchrun, or choose one GPU with CUDA_VISIBLE_DEVICES"
            )
        # With loss scaling, Accelerate calls the step that the optimizer had before.
        self._attach(kwargs["model"], None if args.fp16 else _unwrap(kwargs["optimizer"]))

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self.close()


def _unwrap(optimizer: Any) -> torch.optim.Optimizer | None:
    """The optimizer inside the wrappers of Accelerate and DeepSpeed, which take no step hooks."""
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return optimizer if isinstance(optimizer, torch.optim.Optimizer) else None
