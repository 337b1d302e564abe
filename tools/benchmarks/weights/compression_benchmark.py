"""Times forward passes over streamed bf16 weights, with and without `streamer.compress()`.

The model is 8 layers of Llama-3-8B, with a quarter of its weights' size as the budget. How well
weights compress depends on their training, so its matrices repeat those of a trained checkpoint.
"""

from __future__ import annotations

import argparse
import copy
import statistics
import sys
from pathlib import Path
from typing import Any

import torch
from streaming_benchmark import llama, seconds

import ferry


def fill(model: torch.nn.Module, checkpoint: dict[str, torch.Tensor]) -> None:
    values = torch.cat([tensor.flatten() for tensor in checkpoint.values() if tensor.dim() == 2])
    values = values.to(next(model.parameters()))
    for weight in model.parameters():
        if weight.dim() == 2:
            repeated = values.repeat(-(-weight.numel() // len(values)))
            weight.copy_(repeated[: weight.numel()].view_as(weight))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="safetensors with trained bf16 matrices")
    parser.add_argument("--width", type=int, default=4096)
    parser.add_argument("--tokens", type=int, nargs="+", default=[256, 8192])
    args = parser.parse_args()
    runtime = ferry.Runtime()
    device = runtime.device
    models = {"resident": llama(8, args.width, device)}
    fill(models["resident"], runtime.load_safetensors(args.checkpoint))
    budget = sum(weight.nbytes for weight in models["resident"].layers.parameters()) // 4
    for name in ("plain", "compressed"):
        models[name] = copy.deepcopy(models["resident"])
        streamer = runtime.stream_weights(models[name].layers, budget)
    streamer.compress()

    def forward(model: Any) -> Any:
        return lambda x: model(inputs_embeds=x, use_cache=False).last_hidden_state

    for tokens in args.tokens:
        x = torch.randn(1, tokens, args.width, device=device, dtype=torch.bfloat16)
        first, *others = (forward(model)(x) for model in models.values())
        if not all(torch.equal(first, other) for other in others):
            sys.exit("streaming changed a result")
        rounds = [[seconds(forward(m), x, device, 4) for m in models.values()] for _ in range(5)]
        resident, plain, compressed = (
            1e3 * statistics.median(t) for t in zip(*rounds, strict=True)
        )
        print(
            f"{tokens:5d} tokens: resident {resident:.1f} ms, streamed {plain:.1f} ms, compressed "
            f"{compressed:.1f} ms, which is {plain / compressed:.2f}x as fast",
            flush=True,
        )


if __name__ == "__main__":
    main()
