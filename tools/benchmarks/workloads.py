"""The models that the PyTorch benchmark measures."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How to make a workload."""

    title: str
    model: Callable[[], Any]
    batch: tuple[int, int]
    training_steps: int
    training_batch: tuple[int, int] = (8, 1024)
    dtype: torch.dtype = torch.bfloat16
    # A step that is bound by the host is noisy, so it gets many short turns.
    turns_per_round: int = 1
    steps_per_turn: int = 1


def _gpt2(**shape: int) -> Any:
    options: dict[str, Any] = {
        "vocab_size": 256,
        "bos_token_id": 0,
        "eos_token_id": 0,
        "attn_pdrop": 0.0,
        "resid_pdrop": 0.0,
        "embd_pdrop": 0.0,
        "activation_function": "gelu_pytorch_tanh",
    }
    return transformers.AutoModelForCausalLM.from_config(  # type: ignore[no-untyped-call]
        transformers.AutoConfig.for_model("gpt2", **options, **shape)
    )


def _llama(width: int, hidden: int, layers: int, heads: int, tokens: int) -> Any:
    return transformers.AutoModelForCausalLM.from_config(  # type: ignore[no-untyped-call]
        transformers.AutoConfig.for_model(
            "llama",
            vocab_size=256,
            hidden_size=width,
            intermediate_size=hidden,
            num_hidden_layers=layers,
            num_attention_heads=heads,
            num_key_value_heads=heads // 4,
            max_position_embeddings=tokens,
        )
    )


RECIPES = {
    "L": Recipe(
        "8 layers of Llama-3-8B, 1 x 8192 tokens, bf16",
        lambda: _llama(4096, 14336, 8, 32, 8192),
        batch=(1, 8192),
        training_steps=30,
    ),
    "G": Recipe(
        "GPT-2 12 x 768, 16 x 1024 tokens, bf16",
        _gpt2,
        batch=(16, 1024),
        training_steps=150,
        turns_per_round=5,
        steps_per_turn=3,
    ),
    "tiny": Recipe(
        "4 small Llama layers, 2 x 64 tokens, fp32",
        lambda: _llama(64, 176, 4, 4, 64),
        batch=(2, 64),
        training_steps=2,
        training_batch=(2, 32),
        dtype=torch.float32,
    ),
}


class Workload:
    """A `transformers` backbone, a batch and a loss.

    The model is first trained briefly on the bytes of Python's standard library, so that its
    activations are not those of fresh weights. The loss skips the logits: trainers fuse or chunk
    them, and they would otherwise set the peak.
    """

    def __init__(self, name: str, device: torch.device, training_steps: int | None = None) -> None:
        recipe = RECIPES[name]
        self.name, self.title, self.device = name, recipe.title, device
        torch.manual_seed(0)
        files = sorted(Path(os.__file__).parent.glob("*.py"))
        text = bytearray(b"".join(file.read_bytes() for file in files))
        self._text = torch.frombuffer(text, dtype=torch.uint8).long().to(device)
        with device:
            self.model: Any = recipe.model().to(recipe.dtype).train()
        steps = recipe.training_steps if training_steps is None else training_steps
        self._train(steps, recipe.training_batch)
        self.tokens = self._batch(*recipe.batch)
        self._probe = torch.randn(self.model.config.hidden_size, device=device, dtype=recipe.dtype)
        self.parameters: list[torch.Tensor] = list(self.model.parameters())
        self.layers: list[Any] = [
            module
            for module in self.model.modules()
            if isinstance(module, transformers.GradientCheckpointingLayer)
        ]

    def _batch(self, rows: int, length: int) -> torch.Tensor:
        starts = torch.randint(len(self._text) - length, (rows, 1), device=self.device)
        return self._text[starts + torch.arange(length, device=self.device)]

    def _train(self, steps: int, shape: tuple[int, int]) -> None:
        optimizer = torch.optim.AdamW(self.model.parameters(), 2e-4, fused=True)
        for _ in range(steps):
            tokens = self._batch(*shape)
            self.model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    def loss(self, length: int | None = None) -> torch.Tensor:
        """Runs the forward pass, on the first `length` tokens of each row if that is given."""
        tokens = self.tokens if length is None else self.tokens[:, :length]
        hidden: torch.Tensor = self.model.base_model(tokens, use_cache=False).last_hidden_state
        return (hidden @ self._probe).float().square().mean()

    def activations(self) -> list[torch.Tensor]:
        """One saved tensor for each distinct storage that a forward pass saves, weights aside."""
        weights = {p.untyped_storage().data_ptr() for p in self.parameters}
        seen: dict[int, torch.Tensor] = {}

        def note(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.device == self.tokens.device:
                seen[tensor.untyped_storage().data_ptr()] = tensor.detach()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            self.loss()
        return [tensor for address, tensor in seen.items() if address not in weights]

    def cheap_modules(self) -> list[torch.nn.Module]:
        """The norms and activation functions."""
        return [
            module
            for name, module in self.model.base_model.named_modules()
            if type(module).__name__.endswith("Norm") or name.endswith((".act", ".act_fn"))
        ]
