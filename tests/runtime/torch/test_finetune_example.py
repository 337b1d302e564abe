"""The fine-tuning example, on a model that needs no download."""

import re
import sys

import pytest
import transformers
from helpers import ROOT, run


@pytest.mark.no_sim("the example chooses its own device")
def test_the_example_learns_and_saves_its_model(tmp_path):
    tokenizer = transformers.ByT5Tokenizer()
    config = transformers.GPT2Config(vocab_size=len(tokenizer), n_embd=32, n_layer=2, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    (tmp_path / "text").write_text("A ferry crosses the river and comes back. " * 100)
    folders = [f"--model={tmp_path}/base", f"--output={tmp_path}/tuned", tmp_path / "text"]
    options = ["--steps=20", "--length=32", "--learning-rate=1e-2"]
    output = run([sys.executable, ROOT / "examples/pytorch/finetune.py", *folders, *options])
    before, after = map(float, re.findall(r"^held-out loss \w+: (\S+)", output, re.MULTILINE))
    assert after < before / 2
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned").config.n_embd == 32
