"""Users' checkpoints may hold Ferry's value types, under the module names of release 0.1."""

import pickle

import pytest

import ferry


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("_loader", "BatchSize"),
        ("_loader", "TokenBatch"),
        ("_readback", "Result"),
        ("_residency", "Checkpoint"),
        ("_staging", "Field"),
        ("_tokens", "TokenShard"),
    ],
)
def test_a_pickle_finds_its_class(module, name):
    assert pickle.loads(f"cferry.{module}\n{name}\n.".encode()) is getattr(ferry, name)
