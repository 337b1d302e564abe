"""A whole job in the Trainer gives the same losses and weights with FerryCallback."""

import pytest
import torch
import transformers
from helpers import ZERO_BUDGET, assert_same_bits, deterministic, recomputed_names, saved_stats

import ferry

pytest.importorskip("accelerate")
from ferry.integrations.transformers import FerryCallback

pytestmark = pytest.mark.no_sim("Accelerate does not know the device")


def make_model(lora=False):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=88,
        num_hidden_layers=2,
        num_attention_heads=2,
        attention_dropout=0.1,
        use_cache=False,
    )
    model = transformers.LlamaForCausalLM(config)
    if lora:
        peft = pytest.importorskip("peft")
        adapters = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
        model = peft.get_peft_model(model, adapters)
    return model


def make_rows():
    generator = torch.Generator().manual_seed(0)
    rows = [torch.randint(64, (24 + i % 5 * 4,), generator=generator) for i in range(32)]
    return [{"input_ids": row} for row in rows]


def collate(rows):
    tokens = [row["input_ids"] for row in rows]
    labels = torch.nn.utils.rnn.pad_sequence(tokens, batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": labels >= 0, "labels": labels}


@pytest.fixture
def settings(device, tmp_path):
    if device.type == "cuda" and torch.cuda.device_count() > 1:
        pytest.skip("the Trainer would use every GPU")
    return {
        "output_dir": tmp_path,
        "max_steps": 6,
        "per_device_train_batch_size": 4,
        "learning_rate": 1e-2,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        "use_cpu": device.type == "cpu",
    }


def make_trainer(settings, callbacks, lora=False):
    return transformers.Trainer(
        make_model(lora),
        transformers.TrainingArguments(**settings),
        data_collator=collate,
        train_dataset=make_rows(),
        eval_dataset=make_rows()[:4],
        callbacks=callbacks,
    )


def train(trainer, **arguments):
    with deterministic():
        trainer.train(**arguments)
    keys = ("loss", "grad_norm", "eval_loss")
    logs = [[entry.get(key) for key in keys] for entry in trainer.state.log_history]
    return logs, list(trainer.model.state_dict().values())


def assert_same_job(actual, expected):
    assert len({loss for loss, _, _ in expected[0]}) >= 6
    assert actual[0] == expected[0]
    assert_same_bits(actual[1], expected[1])


def is_attached(callback, model):
    before = saved_stats(callback.runtime)["saves"]
    batch = {name: value.to(model.device) for name, value in collate(make_rows()[:4]).items()}
    model.train()(**batch).loss.backward()
    return saved_stats(callback.runtime)["saves"] > before


@pytest.mark.parametrize(
    ("extra", "lora"),
    [
        ({}, False),
        ({}, True),
        ({"gradient_accumulation_steps": 2, "eval_strategy": "steps", "eval_steps": 2}, False),
        ({"gradient_checkpointing": True}, False),
        ({"bf16": True}, False),
        ({"label_smoothing_factor": 0.1}, False),
    ],
    ids=["plain", "lora", "accumulation_and_evaluation", "checkpointing", "autocast", "own_loss"],
)
def test_a_job_is_unchanged(settings, extra, lora):
    expected = train(make_trainer(settings | extra, [], lora))
    callback = FerryCallback(**ZERO_BUDGET)
    trainer = make_trainer(settings | extra, [callback], lora)
    assert callback.runtime is None
    assert_same_job(train(trainer), expected)
    assert recomputed_names(callback.runtime)
    assert not is_attached(callback, trainer.model)


def test_a_job_that_fits_moves_nothing(settings):
    callback = FerryCallback()
    assert_same_job(train(make_trainer(settings, [callback])), train(make_trainer(settings, [])))
    assert not recomputed_names(callback.runtime)


def test_a_checkpoint_resumes_without_ferry(settings, tmp_path):
    settings |= {"save_strategy": "steps", "save_steps": 3}
    expected = train(make_trainer(settings, [FerryCallback(**ZERO_BUDGET)]))
    resumed = train(make_trainer(settings, []), resume_from_checkpoint=tmp_path / "checkpoint-3")
    assert_same_job(resumed, expected)


class FailsOnce(transformers.TrainerCallback):
    def __init__(self, ferry_callback):
        self.ferry_callback, self.runtime = ferry_callback, None

    def on_step_end(self, args, state, control, **kwargs):
        if self.runtime is None:
            self.runtime = self.ferry_callback.runtime
            raise torch.OutOfMemoryError("CUDA out of memory.")


def test_the_batch_size_finder_attaches_afresh(settings):
    callback = FerryCallback(**ZERO_BUDGET)
    failure = FailsOnce(callback)
    trainer = make_trainer(settings | {"auto_find_batch_size": True}, [callback, failure])
    trainer.train()
    assert 0 < saved_stats(failure.runtime)["saves"] < saved_stats(callback.runtime)["saves"]
    assert not is_attached(callback, trainer.model)


def test_close_detaches_after_a_failure(settings):
    callback = FerryCallback(**ZERO_BUDGET)
    trainer = make_trainer(settings, [callback, FailsOnce(callback)])
    with pytest.raises(torch.OutOfMemoryError):
        trainer.train()
    assert is_attached(callback, trainer.model)
    callback.close()
    assert not is_attached(callback, trainer.model)


def test_data_parallel_is_refused(settings):
    args = transformers.TrainingArguments(**settings)
    args._n_gpu = 2
    with pytest.raises(ferry.InvalidArgumentError, match=r"2 GPUs.*torchrun"):
        FerryCallback().on_train_begin(args, None, None, model=make_model(), optimizer=None)


def test_a_job_in_trl_is_unchanged(settings):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")

    def job(callbacks):
        data = datasets.Dataset.from_list([{"text": f"{i} {i * i} " * 4} for i in range(32)])
        model = make_model()
        model.resize_token_embeddings(384, mean_resizing=False)
        args = trl.SFTConfig(**settings, gradient_checkpointing=False, bf16=False)
        options = {"processing_class": transformers.ByT5Tokenizer(), "callbacks": callbacks}
        return train(trl.SFTTrainer(model, args, train_dataset=data, **options))

    callback = FerryCallback(**ZERO_BUDGET)
    assert_same_job(job([callback]), job([]))
    assert recomputed_names(callback.runtime)
