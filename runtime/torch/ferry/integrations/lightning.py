"""Ferry for Lightning's Trainer."""

from __future__ import annotations

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from ferry.integrations._callback import AttachingCallback

__all__ = ["FerryCallback"]


class FerryCallback(AttachingCallback, Callback):
    """Runs `ferry.attach` on the LightningModule for the length of `fit()`.

        Trainer(callbacks=[FerryCallback()], ...)

    Ferry manages all of `training_step`, whether or not that calls the module's `forward`.
    """

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        optimizer = trainer.optimizers[0] if len(trainer.optimizers) == 1 else None
        step = self._attach(pl_module, optimizer)

        # No pair of callback hooks encloses just training_step: the batch hooks also enclose
        # backward, and an optimizer such as L-BFGS runs many steps between them. The strategy is
        # wrapped and not the module, which users copy and pickle.
        strategy = trainer.strategy
        original = strategy.training_step

        def training_step(*args: Any, **kwargs: Any) -> Any:
            with step():
                return original(*args, **kwargs)

        if "training_step" in vars(strategy):
            self._cleanup.callback(setattr, strategy, "training_step", original)
        else:
            self._cleanup.callback(delattr, strategy, "training_step")
        strategy.training_step = training_step  # type: ignore[method-assign]

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.close()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self.close()
