"""Trains a small model with batch prefetching, activation offloading and delayed logging.

python examples/pytorch/train.py
torchrun --standalone --nproc-per-node=2 examples/pytorch/train.py
"""

import os

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ferry

CONFIG = 'saved_tensors { device_budget: "2MiB" compression: LOSSLESS }'


def make_model(width: int = 256) -> nn.Module:
    layers: list[nn.Module] = [nn.Linear(16, width)]
    for _ in range(4):
        # Norms and activations are cheaper to recompute than to keep or offload.
        cheap = ferry.recompute(nn.Sequential(nn.LayerNorm(width), nn.GELU()))
        layers += [cheap, nn.Linear(width, width)]
    return nn.Sequential(*layers, nn.Linear(width, 1))


def make_loader() -> DataLoader[tuple[torch.Tensor, ...]]:
    inputs = torch.randn(30 * 512, 16)
    return DataLoader(TensorDataset(inputs, inputs[:, :1].sin()), batch_size=512)


def main() -> None:
    # One runtime for each rank.
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    rt = ferry.Runtime(CONFIG)

    torch.manual_seed(int(os.environ.get("RANK", 0)))
    model = make_model().to(rt.device)
    if torch.distributed.is_torchelastic_launched():
        torch.distributed.init_process_group()
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4)

    losses = rt.readback()
    for inputs, targets in rt.batches(make_loader()):
        with rt.saved_tensors(resident=model.parameters()):
            loss = nn.functional.mse_loss(model(inputs), targets)
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        optimizer.zero_grad()
        for step, value in losses.step(loss):
            print(f"step {step}: loss {value.item():.4f}")
    for step, value in losses.flush():
        print(f"step {step}: loss {value.item():.4f}")
    print(rt.summary())

    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
