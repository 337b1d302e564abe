"""The models that the PyTorch benchmark measures."""

from __future__ import annotations

import abc
import contextlib
import copy
import dataclasses
import functools
import importlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How to make a workload."""

    title: str
    kind: Callable[[Recipe, torch.device], Workload]
    model: Callable[[], Any]
    # Rows and tokens, or images and the pixels along their side.
    batch: tuple[int, int]
    # These four apply to language models alone.
    training_steps: int = 0
    training_batch: tuple[int, int] = (8, 1024)
    dtype: torch.dtype = torch.bfloat16
    lora_rank: int = 0
    # A step that is bound by the host is noisy, so it gets many short turns.
    turns_per_round: int = 1
    steps_per_turn: int = 1


@functools.cache
def text() -> torch.Tensor:
    """The bytes of Python's standard library, as tokens."""
    files = sorted(Path(os.__file__).parent.glob("*.py"))
    contents = bytearray(b"".join(file.read_bytes() for file in files))
    return torch.frombuffer(contents, dtype=torch.uint8).long()


class Workload(abc.ABC):
    """A backbone, a batch and a loss.

    The loss skips the logits: trainers fuse or chunk them, and they would otherwise set the peak.
    """

    def __init__(self, recipe: Recipe, model: Any, inputs: torch.Tensor, length: int) -> None:
        self.recipe, self.model, self.inputs, self.length = recipe, model, inputs, length
        self.device = inputs.device
        self.parameters: list[torch.Tensor] = list(model.parameters())

    @abc.abstractmethod
    def loss(self, length: int | None = None) -> torch.Tensor:
        """Runs the forward pass, on the first `length` tokens of each row, or that many images."""

    @property
    def backbone(self) -> Any:
        """The module that `loss` calls."""
        return self.model

    @property
    def layers(self) -> list[Any]:
        """The blocks that gradient checkpointing would wrap."""
        return [
            module
            for module in self.model.modules()
            if isinstance(module, transformers.GradientCheckpointingLayer)
            or type(module).__name__ == "Bottleneck"
        ]

    @contextlib.contextmanager
    def unmasked(self) -> Iterator[None]:
        """Keeps the kernels the same in a traced graph, where transformers would add a mask.

        It makes no mask for an attention function that it does not know by name.
        """
        config = getattr(self.model, "config", transformers.PreTrainedConfig())
        usual = config._attn_implementation
        if usual == "sdpa":
            functions: Any = transformers.AttentionInterface
            functions.register("unmasked", functions()[usual])
            config._attn_implementation = "unmasked"
        try:
            yield
        finally:
            config._attn_implementation = usual

    def twin(self) -> Workload:
        """The same work on new modules with the same tensors, so that hooks on them stay apart."""
        shared = {id(tensor): tensor for tensor in [*self.parameters, *self.model.buffers()]}
        twin = copy.copy(self)
        twin.model = copy.deepcopy(self.model, shared)
        return twin

    def activations(self) -> list[torch.Tensor]:
        """One saved tensor for each distinct storage that a forward pass saves, weights aside."""
        weights = {p.untyped_storage().data_ptr() for p in self.parameters}
        seen: dict[int, torch.Tensor] = {}

        def note(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.device == self.device:
                seen[tensor.untyped_storage().data_ptr()] = tensor.detach()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            self.loss()
        return [tensor for address, tensor in seen.items() if address not in weights]

    def activation_bytes(self) -> int:
        return sum(tensor.untyped_storage().nbytes() for tensor in self.activations())

    def cheap_modules(self) -> list[torch.nn.Module]:
        """The norms and activation functions of a transformer."""
        return [
            module
            for name, module in self.model.named_modules()
            if type(module).__name__.endswith("Norm")
            or name.endswith((".act", ".act_fn", ".activation_fn"))
        ]


class LanguageModel(Workload):
    """A decoder, first trained briefly so that its activations are not those of fresh weights."""

    def __init__(self, recipe: Recipe, device: torch.device) -> None:
        tokens = text().to(device)

        def batch(rows: int, length: int) -> torch.Tensor:
            starts = torch.randint(len(tokens) - length, (rows, 1), device=device)
            return tokens[starts + torch.arange(length, device=device)]

        with device:
            model = recipe.model().to(recipe.dtype).train()
        optimizer = torch.optim.AdamW(model.parameters(), 2e-4, fused=True)
        for _ in range(recipe.training_steps):
            inputs = batch(*recipe.training_batch)
            model(inputs, labels=inputs).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        if recipe.lora_rank:
            peft = importlib.import_module("peft")
            # Adapters start at zero by default, and half of their gradients would then be zero.
            adapters = peft.LoraConfig(
                r=recipe.lora_rank, target_modules="all-linear", init_lora_weights=False
            )
            peft.get_peft_model(model, adapters)
        super().__init__(recipe, model, batch(*recipe.batch), length=recipe.batch[1])
        self._probe = torch.randn(model.config.hidden_size, device=device, dtype=recipe.dtype)

    @property
    def backbone(self) -> Any:
        return self.model.base_model

    def loss(self, length: int | None = None) -> torch.Tensor:
        output = self.backbone(self.inputs[:, :length], use_cache=False)
        hidden: torch.Tensor = output.last_hidden_state
        return (hidden @ self._probe).float().square().mean()


class VisionModel(Workload):
    """Fresh fp32 weights under bf16 autocast, on images of smoothed noise, with channels last."""

    def __init__(self, recipe: Recipe, device: torch.device) -> None:
        count, side = recipe.batch
        with device:
            model = recipe.model().to(memory_format=torch.channels_last).train()
            noise = torch.randn(count, 3, side // 4, side // 4)
        images = torch.nn.functional.interpolate(noise, side, mode="bilinear")
        super().__init__(recipe, model, images.to(memory_format=torch.channels_last), length=count)

    def loss(self, length: int | None = None) -> torch.Tensor:
        with torch.autocast(self.device.type, torch.bfloat16):
            output = self.model(self.inputs[:length])
        features: torch.Tensor = output if torch.is_tensor(output) else output.pooler_output
        return features.float().square().mean()


def _decoder(kind: str, **shape: Any) -> Any:
    config = transformers.AutoConfig.for_model(kind, vocab_size=256, **shape)
    return transformers.AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call]


def _gpt2(**shape: int) -> Any:
    return _decoder(
        "gpt2",
        bos_token_id=0,
        eos_token_id=0,
        attn_pdrop=0.0,
        resid_pdrop=0.0,
        embd_pdrop=0.0,
        activation_function="gelu_pytorch_tanh",
        **shape,
    )


def _llama(width: int, hidden: int, layers: int, heads: int, tokens: int) -> Any:
    return _decoder(
        "llama",
        hidden_size=width,
        intermediate_size=hidden,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=heads // 4,
        max_position_embeddings=tokens,
    )


def _mixture(width: int, hidden: int, layers: int, heads: int, experts: int) -> Any:
    return _decoder(
        "qwen3_moe",
        hidden_size=width,
        moe_intermediate_size=hidden,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=heads // 8,
        head_dim=2 * width // heads,
        num_experts=experts,
        num_experts_per_tok=experts // 4,
    )


def _vit(**shape: Any) -> Any:
    config = transformers.AutoConfig.for_model("vit", **shape)
    return transformers.AutoModel.from_config(config)  # type: ignore[no-untyped-call]


class _MeanPool(torch.nn.Module):
    """Global average pooling. PyTorch promises no deterministic backward for its adaptive pool."""

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return features.mean((2, 3))


def _resnet50() -> Any:
    model = importlib.import_module("torchvision.models").resnet50()
    model.avgpool = _MeanPool()
    return model


def _tiny_resnet() -> Any:
    block = importlib.import_module("torchvision.models.resnet").Bottleneck
    stem = torch.nn.Conv2d(3, 16, 3, stride=2)
    return torch.nn.Sequential(stem, *(block(16, 4) for _ in range(4)), _MeanPool())


def _tiny_decoder(title: str, model: Callable[[], Any], lora_rank: int = 0) -> Recipe:
    return Recipe(
        f"{title}, 2 x 64 tokens, fp32",
        LanguageModel,
        model,
        batch=(2, 64),
        training_steps=2,
        training_batch=(2, 32),
        dtype=torch.float32,
        lora_rank=lora_rank,
    )


# The same architectures as below, at sizes that take seconds on a CPU.
TINY_RECIPES = {
    "L": _tiny_decoder("4 small Llama layers", lambda: _llama(64, 176, 4, 4, 64)),
    "LoRA": _tiny_decoder(
        "4 small Llama layers with rank-4 adapters", lambda: _llama(64, 176, 4, 4, 64), lora_rank=4
    ),
    "G": _tiny_decoder("GPT-2 4 x 64", lambda: _gpt2(n_layer=4, n_embd=64, n_head=4)),
    "MoE": _tiny_decoder("4 small Qwen3 layers of 8 experts", lambda: _mixture(64, 32, 4, 8, 8)),
    "ViT": Recipe(
        "A vision transformer 4 x 64, 4 images of 64 x 64, autocast",
        VisionModel,
        lambda: _vit(
            hidden_size=64,
            intermediate_size=256,
            num_hidden_layers=4,
            num_attention_heads=4,
            image_size=64,
        ),
        batch=(4, 64),
    ),
    "ResNet": Recipe(
        "A ResNet of 4 narrow blocks, 4 images of 32 x 32, autocast",
        VisionModel,
        _tiny_resnet,
        batch=(4, 32),
    ),
}
_LLAMA = Recipe(
    "8 layers of Llama-3-8B, 1 x 8192 tokens, bf16",
    LanguageModel,
    lambda: _llama(4096, 14336, 8, 32, 8192),
    batch=(1, 8192),
    training_steps=30,
)
RECIPES = {
    "L": _LLAMA,
    "LoRA": dataclasses.replace(
        _LLAMA, title="L, frozen, with rank-16 adapters on every linear layer", lora_rank=16
    ),
    "G": Recipe(
        "GPT-2 12 x 768, 16 x 1024 tokens, bf16",
        LanguageModel,
        _gpt2,
        batch=(16, 1024),
        training_steps=150,
        turns_per_round=5,
        steps_per_turn=3,
    ),
    "MoE": Recipe(
        "8 layers of Qwen3-30B-A3B with 32 experts, 8 for each token, 2 x 4096 tokens, bf16",
        LanguageModel,
        lambda: _mixture(2048, 768, 8, 32, 32),
        batch=(2, 4096),
        training_steps=30,
    ),
    "ViT": Recipe(
        "ViT-B/16, 128 images of 224 x 224, autocast",
        VisionModel,
        _vit,
        batch=(128, 224),
        turns_per_round=2,
        steps_per_turn=2,
    ),
    "ResNet": Recipe(
        "ResNet-50, 256 images of 224 x 224, autocast",
        VisionModel,
        _resnet50,
        batch=(256, 224),
        steps_per_turn=2,
    ),
    "tiny": TINY_RECIPES["L"],
}


def build(recipe: Recipe, device: torch.device) -> Workload:
    torch.manual_seed(0)
    return recipe.kind(recipe, device)
