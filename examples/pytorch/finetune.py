"""Fine-tunes a small pretrained language model on text files, within a limit on GPU memory.

python examples/pytorch/finetune.py
python examples/pytorch/finetune.py --memory-limit 4GiB --output tuned notes/*.txt

`ferry.attach` is the only change to an ordinary training loop.
"""

import argparse
import os
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.utils.data import DataLoader, RandomSampler, TensorDataset

import ferry


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("files", nargs="*", type=Path, help="the text; by default some of Python's own library")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a model's name or folder")
    add("--memory-limit", default="auto", help='"auto", a size such as 4GiB, or a share of the GPU')
    add("--steps", type=int, default=50)
    add("--batch-size", type=int, default=8)
    add("--length", type=int, default=512, help="tokens in a row")
    add("--learning-rate", type=float, default=1e-4)
    add("--output", type=Path, help="a folder for the tuned model")
    args = parser.parse_args()
    args.files = args.files or sorted(Path(os.__file__).parent.glob("[a-d]*.py"))
    return args


def read_rows(files: list[Path], tokenizer: Any, length: int) -> torch.Tensor:
    """The files' tokens, cut into rows and shuffled."""
    texts = [file.read_text(encoding="utf-8") for file in files]
    documents = tokenizer(texts, verbose=False).input_ids
    tokens = torch.tensor([token for document in documents for token in document])
    rows = tokens[: len(tokens) // length * length].view(-1, length)
    return rows[torch.randperm(len(rows))]


def loss_of(model: Any, rows: torch.Tensor) -> torch.Tensor:
    rows = rows.to(model.device)
    with torch.autocast("cuda", torch.bfloat16, enabled=rows.is_cuda):
        loss: torch.Tensor = model(rows, labels=rows, use_cache=False).loss
    return loss


@torch.no_grad()
def evaluate(model: Any, rows: torch.Tensor) -> float:
    model.eval()
    loss = loss_of(model, rows).item()
    model.train()
    return loss


def main() -> None:
    args = parse_arguments()
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    optimizer = torch.optim.AdamW(model.parameters(), args.learning_rate)

    rows = read_rows(args.files, tokenizer, args.length)
    if len(rows) < 2 * args.batch_size:
        raise SystemExit(f"the text gives {len(rows)} rows, and two batches are needed")
    held_out, training = rows[: args.batch_size], TensorDataset(rows[args.batch_size :])
    sampler = RandomSampler(training, num_samples=args.steps * args.batch_size)
    print(f"held-out loss before: {evaluate(model, held_out):.4f}")

    attached = ferry.attach(model, optimizer, memory_limit=args.memory_limit)

    for step, (batch,) in enumerate(DataLoader(training, args.batch_size, sampler=sampler)):
        loss = loss_of(model, batch)
        loss.backward()  # type: ignore[no-untyped-call]
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0:
            print(f"step {step}: loss {loss.item():.4f}")

    print(f"held-out loss after: {evaluate(model, held_out):.4f}")
    print(attached.runtime.summary())
    if args.output:
        model.save_pretrained(args.output)
        tokenizer.save_pretrained(args.output)


if __name__ == "__main__":
    main()
