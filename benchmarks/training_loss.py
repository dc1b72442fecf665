"""Trains a language model with AdamW on the bytes of real text, and compares each side's losses with eager's.

    PYTHONPATH=python python benchmarks/training_loss.py gpt2 llama

It needs a GPU and transformers. The models and batches have the sizes of the training jobs in `real_jobs.py`, and the
text is the source of Python's standard library. Every side starts from the same weights and sees the same batches.
`again` is eager a second time: its atomic sums come in another order, which shows how far rounding alone moves a loss.
A graph that is left to PyTorch is an error.
"""

import argparse
import multiprocessing
import statistics
import sysconfig
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import real_jobs
import torch

SIDES = ("eager", "again", "peer", "ours")
SHAPES = {"gpt2": (8, 1024), "llama": (4, 2048)}
RATE, WARM_UP_STEPS, LAST_STEPS = 3e-4, 30, 20


def text() -> torch.Tensor:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return torch.frombuffer(bytearray(b"".join(map(Path.read_bytes, files))), dtype=torch.uint8)


def model_named(name: str) -> Any:
    from transformers import GPT2Config, GPT2LMHeadModel

    if name == "llama":
        return real_jobs.llama(2, 32000, use_cache=False)
    config = GPT2Config(n_layer=4, vocab_size=50304, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, use_cache=False)
    return GPT2LMHeadModel(config)


def losses(name: str, side: str, steps: int) -> list[float]:
    warnings.filterwarnings("error", ".*Kernelwright")
    torch.manual_seed(0)
    with torch.device("cuda"):
        run = model = model_named(name)
    if side in ("peer", "ours"):
        run = torch.compile(model, **(real_jobs.Side(side, None).backend_settings() if side == "ours" else {}))
    optimizer = torch.optim.AdamW(model.parameters(), RATE, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / WARM_UP_STEPS))
    (rows, length), found = SHAPES[name], []
    windows = text().cuda().unfold(0, length, 1)
    for starts in torch.randint(len(windows), (steps, rows)).cuda():
        tokens = windows[starts].long()
        with torch.autocast("cuda", torch.bfloat16):
            loss = run(tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        found.append(loss.detach())
    return torch.stack(found).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", choices=SHAPES)
    parser.add_argument("--steps", type=int, default=300)
    options = parser.parse_args()
    for name in options.models:
        with ProcessPoolExecutor(len(SIDES), multiprocessing.get_context("spawn")) as processes:
            runs = {side: processes.submit(losses, name, side, options.steps) for side in SIDES}
        for side, run in runs.items():
            found = run.result()
            away = [abs(it - eager) for it, eager in zip(found, runs["eager"].result(), strict=True)]
            print(
                f"{name} {side}: loss {found[0]:.4f} to {statistics.mean(found[-LAST_STEPS:]):.4f}; "
                f"from eager's {statistics.mean(away):.5f} in the mean and {max(away):.5f} at most",
                flush=True,
            )


if __name__ == "__main__":
    main()
