"""A whole job in Lightning gives the same losses and weights with FerryCallback."""

import pytest
import torch
from helpers import ZERO_BUDGET, assert_same_bits, deterministic, recomputed_names, saved_stats
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

lightning = pytest.importorskip("lightning")
from ferry.integrations.lightning import FerryCallback  # noqa: E402

pytestmark = [
    pytest.mark.no_sim("Lightning does not know the device"),
    pytest.mark.filterwarnings("ignore:::lightning"),
]


class Regression(lightning.LightningModule):
    """It has no `forward`, as is usual in Lightning."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        blocks = [
            nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32), nn.GELU(), nn.Dropout(0.1))
            for _ in range(3)
        ]
        self.net = nn.Sequential(*blocks, nn.Linear(32, 1))
        self.losses = []

    def loss(self, batch):
        loss = nn.functional.mse_loss(self.net(batch[0]), batch[1])
        self.losses.append(loss.detach())
        return loss

    def training_step(self, batch):
        return self.loss(batch)

    def validation_step(self, batch):
        self.loss(batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-2)


class WithForward(Regression):
    def forward(self, batch):
        return self.loss(batch)

    def training_step(self, batch):
        return self(batch)


class WithClosures(Regression):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), 0.1, max_iter=3)


class WithTwoOptimizers(Regression):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        for optimizer in self.optimizers():
            self.zero_grad()
            self.manual_backward(self.loss(batch))
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), 0.05) for part in (self.net[:2], self.net[2:])]


class Failing(Regression):
    def training_step(self, batch):
        loss = self.loss(batch)
        if self.global_step == 2:
            raise ValueError("a bad batch")
        return loss


def fit(module, device, callbacks, **settings):
    inputs = torch.randn(6 * 64, 32, generator=torch.Generator().manual_seed(0))
    loader = DataLoader(TensorDataset(inputs, inputs[:, :1].sin()), batch_size=64)
    trainer = lightning.Trainer(
        accelerator=device.type,
        devices=1,
        max_epochs=2,
        callbacks=callbacks,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **settings,
    )
    with deterministic():
        trainer.fit(module, loader, loader)
    return trainer


def assert_detached(callback, module, device):
    before = saved_stats(callback.runtime)["saves"]
    batch = torch.randn(64, 32, device=device), torch.randn(64, 1, device=device)
    module.to(device).training_step(batch).backward()
    assert saved_stats(callback.runtime)["saves"] == before
    assert "training_step" not in vars(module.trainer.strategy)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (Regression, {}),
        (Regression, {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5}),
        (Regression, {"precision": "bf16-mixed"}),
        (WithForward, {}),
        (WithClosures, {}),
        (WithTwoOptimizers, {}),
    ],
    ids=["plain", "accumulation", "autocast", "forward", "closures", "manual"],
)
def test_a_job_is_unchanged(device, kind, settings):
    fit(expected := kind(), device, [], **settings)
    callback = FerryCallback(**ZERO_BUDGET)
    fit(actual := kind(), device, [callback], **settings)
    assert len(expected.losses) >= 24
    assert_same_bits(actual.losses, expected.losses)
    assert_same_bits(list(actual.parameters()), list(expected.parameters()))
    assert recomputed_names(callback.runtime)


def test_each_fit_attaches_and_detaches(device):
    callback, module, runtimes = FerryCallback(**ZERO_BUDGET), WithForward(), set()
    for _ in range(2):
        fit(module, device, [callback])
        assert recomputed_names(callback.runtime)
        assert_detached(callback, module, device)
        runtimes.add(callback.runtime)
    assert len(runtimes) == 2


def test_a_failure_detaches(device):
    callback, module = FerryCallback(**ZERO_BUDGET), Failing()
    with pytest.raises(ValueError, match="a bad batch"):
        fit(module, device, [callback])
    assert saved_stats(callback.runtime)["saves"] > 0
    module.__class__ = Regression
    assert_detached(callback, module, device)
