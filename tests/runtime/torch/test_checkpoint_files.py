"""`load_safetensors` against the libraries that write and read such files."""

import json

import pytest
import torch
from helpers import assert_same_bits

import ferry

safetensors = pytest.importorskip("safetensors.torch")
transformers = pytest.importorskip("transformers")

INDEX = "model.safetensors.index.json"
NORM = "model.norm.weight"


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def save_other_weights(model, path):
    safetensors.save_file({k: v + 1 for k, v in model.state_dict().items()}, path, {"format": "pt"})


def as_saved(model, folder):
    pass


def stale_index(model, folder):
    model.save_pretrained(folder)


def one_file_beside_shards(model, folder):
    save_other_weights(model, folder / "model.safetensors")


def variants_beside_shards(model, folder):
    save_other_weights(model, folder / "consolidated.safetensors")
    names = dict.fromkeys(model.state_dict(), "consolidated.safetensors")
    (folder / "consolidated.safetensors.index.json").write_text(json.dumps({"weight_map": names}))


def file_named_by_the_config(model, folder):
    save_other_weights(model, folder / "best.safetensors")
    edit(folder / "config.json", lambda c: c.update(transformers_weights="best.safetensors"))


def unlisted_tensor(model, folder):
    edit(folder / INDEX, lambda index: index["weight_map"].pop(NORM))


def tensor_in_two_shards(model, folder):
    safetensors.save_file({NORM: torch.full((16,), 7.0)}, folder / "z.safetensors")
    edit(folder / INDEX, lambda index: index["weight_map"].update(absent="z.safetensors"))


@pytest.mark.parametrize(
    "change",
    [
        as_saved,
        stale_index,
        one_file_beside_shards,
        variants_beside_shards,
        file_named_by_the_config,
        unlisted_tensor,
        tensor_in_two_shards,
    ],
)
def test_a_folder_gives_what_transformers_loads(device, tmp_path, change):
    config = transformers.LlamaConfig(
        vocab_size=32,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
    )
    model = transformers.LlamaForCausalLM(config)
    model.save_pretrained(tmp_path, max_shard_size="10KB")
    change(model, tmp_path)
    expected = transformers.LlamaForCausalLM.from_pretrained(tmp_path).state_dict()
    actual = ferry.Runtime(device=device).load_safetensors(tmp_path)
    assert actual.keys() == expected.keys()
    assert_same_bits([actual[name] for name in expected], list(expected.values()))


@pytest.mark.parametrize("shape", [(8,), (4, 16), (2, 3, 5)])
def test_four_bit_floats_keep_their_shape(device, tmp_path, shape):
    packed = torch.randint(256, shape, dtype=torch.uint8)
    safetensors.save_file({"w": packed.view(torch.float4_e2m1fn_x2)}, tmp_path / "w.safetensors")
    actual = ferry.Runtime(device=device).load_safetensors(tmp_path)["w"]
    assert torch.equal(actual.view(torch.uint8), packed)
