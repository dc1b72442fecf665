"""Times whole jobs through the Python API and the back end, beside eager and torch.compile.

    PYTHONPATH=python python benchmarks/real_jobs.py results.jsonl decode_1 generate train_gpt2

It needs a GPU, transformers, and for some jobs torchvision or peft. Weights are random, so nothing is downloaded. Each
job and side has its own process. All of them build at once, and then take turns to time themselves on an idle host, so
they must fit on the GPU together: on 80 GB, name at most two training jobs.

`off_eager` is the relative distance of a result from eager's. It is a rough check: in bfloat16, greedy tokens and a
ResNet's first gradient differ on every compiled side.
"""

import argparse
import functools
import json
import multiprocessing
import os
import statistics
import time
import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

import kernelwright

SIDES = ("eager", "peer", "ours", "graphs")  # the last is the peer's `reduce-overhead` mode, for training
ROUNDS = 4
Step = Callable[[], torch.Tensor]


@dataclass
class Side:
    name: str
    budget: float | None  # of tuning; without one the API is `compile`, and the back end gets five seconds

    def for_inference(self, model: nn.Module, example: Any, varies: bool = False, freeze: bool = True) -> Any:
        if self.name == "eager":
            return model
        if self.name == "peer":
            return torch.compile(model, dynamic=True) if varies else torch.compile(model, mode="reduce-overhead")
        if self.budget is None:
            return kernelwright.compile(model, example, dynamic_shapes=varies or None, freeze=freeze)
        return kernelwright.optimize(model, example, dynamic_shapes=varies or None, freeze=freeze, budget=self.budget)

    def backend_settings(self) -> dict[str, Any]:
        from kernelwright.backend import backend

        return {"backend": backend, "mode": None, "options": {"budget": 5 if self.budget is None else self.budget}}

    def training_step(self, model: nn.Module, loss_of: Callable[[Any], torch.Tensor]) -> Step:
        """Forward and backward under autocast. An optimizer would be the same on every side."""
        run: Any = model
        if self.name == "ours":
            run = torch.compile(model, **self.backend_settings())
        elif self.name != "eager":
            run = torch.compile(model, mode="reduce-overhead" if self.name == "graphs" else None)
        watched = next(weight for weight in model.parameters() if weight.requires_grad)

        def step() -> Any:
            model.zero_grad()
            torch.compiler.cudagraph_mark_step_begin()
            with torch.autocast("cuda", torch.bfloat16):
                loss = loss_of(run)
            loss.backward()
            return watched.grad

        return step


WIDTH, HIDDEN, HEAD, HEADS, KEY_HEADS, WORDS, POSITIONS = 2048, 8192, 64, 32, 8, 128256, 1024


def rotated(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    return x * cos + torch.cat([-x[..., HEAD // 2 :], x[..., : HEAD // 2]], -1) * sin


class Int4Linear(nn.Module):
    """Two weights to a byte, with a scale and a least value for each group of 128."""

    GROUP = 128

    def __init__(self, weight: torch.Tensor) -> None:
        super().__init__()
        groups = weight.detach().float().unflatten(1, (-1, self.GROUP))
        least, most = groups.aminmax(dim=-1, keepdim=True)
        levels = ((groups - least) / (most - least) * 15).round().to(torch.uint8).flatten(1)
        self.packed = nn.Buffer(levels[:, ::2] | levels[:, 1::2] << 4)
        self.scale, self.least = nn.Buffer((most - least) / 15), nn.Buffer(least)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        levels = torch.stack([self.packed & 15, self.packed >> 4], -1).view(len(self.packed), -1, self.GROUP)
        return F.linear(x, (levels.to(x.dtype) * self.scale + self.least).flatten(1))


class DecoderLayer(nn.Module):
    def __init__(self, batch: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(WIDTH, 1e-5), nn.RMSNorm(WIDTH, 1e-5)
        self.qkv = nn.Linear(WIDTH, (HEADS + 2 * KEY_HEADS) * HEAD, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.gate, self.up = nn.Linear(WIDTH, HIDDEN, bias=False), nn.Linear(WIDTH, HIDDEN, bias=False)
        self.down = nn.Linear(HIDDEN, WIDTH, bias=False)
        self.keys = nn.Buffer(torch.randn(batch, KEY_HEADS, POSITIONS, HEAD))
        self.values = nn.Buffer(torch.randn(batch, KEY_HEADS, POSITIONS, HEAD))

    def forward(
        self, x: torch.Tensor, position: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, mask: torch.Tensor
    ) -> torch.Tensor:
        parts = self.qkv(self.attention_norm(x)).split([WIDTH, KEY_HEADS * HEAD, KEY_HEADS * HEAD], -1)
        query, key, value = (part.view(len(x), 1, -1, HEAD).transpose(1, 2) for part in parts)
        self.keys.index_copy_(2, position, rotated(key, cos, sin))
        self.values.index_copy_(2, position, value)
        heads = F.scaled_dot_product_attention(rotated(query, cos, sin), self.keys, self.values, mask, enable_gqa=True)
        x = x + self.out(heads.transpose(1, 2).reshape(len(x), 1, WIDTH))
        normed = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class Decoder(nn.Module):
    """One token of a 1.2B Llama, whose static cache is held in buffers."""

    def __init__(self, batch: int) -> None:
        super().__init__()
        self.embedding, self.norm = nn.Embedding(WORDS, WIDTH), nn.RMSNorm(WIDTH, 1e-5)
        self.layers = nn.ModuleList(DecoderLayer(batch) for _ in range(16))
        self.last: nn.Module | None = None
        rates = 10000 ** -(torch.arange(HEAD // 2).float().repeat(2) / (HEAD // 2))
        angles = torch.outer(torch.arange(POSITIONS), rates)
        self.cos, self.sin = nn.Buffer(angles.cos()), nn.Buffer(angles.sin())

    def forward(self, token: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
        x = self.embedding(token)
        mask = (torch.arange(POSITIONS, device=position.device) <= position).view(1, 1, 1, -1)
        for layer in self.layers:
            x = layer(x, position, self.cos[position], self.sin[position], mask)
        return self.last(self.norm(x)) if self.last else F.linear(self.norm(x), self.embedding.weight)


def in_bfloat16(make: Callable[[], Any]) -> Any:
    """Made in float32, the sides' models would not fit on the GPU together."""
    torch.set_default_dtype(torch.bfloat16)
    try:
        return make()
    finally:
        torch.set_default_dtype(torch.float32)


def inference_step(side: Side, model: nn.Module, *inputs: torch.Tensor) -> Step:
    return torch.no_grad()(functools.partial(side.for_inference(model.bfloat16().eval(), inputs), *inputs))


def decode(side: Side, batch: int, in_int4: bool = False, with_last: bool = False) -> Step:
    """The last projection is the embedding, and only `with_last` has a copy in int4."""
    model = in_bfloat16(lambda: Decoder(batch))
    if with_last:
        model.last = Int4Linear(model.embedding.weight)
    for layer in model.layers if in_int4 else ():
        for name in ("qkv", "out", "gate", "up", "down"):
            setattr(layer, name, Int4Linear(getattr(layer, name).weight))
    return inference_step(side, model, torch.randint(WORDS, (batch, 1)), torch.tensor([900]))


def llama(layers: int, words: int = WORDS, **settings: Any) -> Any:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": WIDTH, "intermediate_size": HIDDEN, "vocab_size": words, "max_position_embeddings": 4096}
    counts = {"num_hidden_layers": layers, "num_attention_heads": HEADS, "num_key_value_heads": KEY_HEADS}
    return LlamaForCausalLM(LlamaConfig(**sizes, **counts, tie_word_embeddings=True, **settings))


def generate(side: Side, through_api: bool = False) -> Step:
    """transformers' own loop: 64 greedy tokens with a static cache. Its default is to compile the step."""
    from transformers import CompileConfig

    model, prompt = llama(8).bfloat16().eval(), torch.randint(32000, (1, 32))
    settings = {"max_new_tokens": 64, "min_new_tokens": 64, "do_sample": False, "cache_implementation": "static"}
    if side.name == "eager":
        settings["disable_compile"] = True
    elif side.name == "ours" and through_api:
        model = side.for_inference(model, prompt, freeze=False)  # which would keep a merged copy of three projections
    elif side.name == "ours":
        settings["compile_config"] = CompileConfig(**side.backend_settings())
    return lambda: model.generate(prompt, **settings)


class Encoder(nn.Module):
    def __init__(self) -> None:
        from transformers import BertConfig, BertModel

        super().__init__()
        self.bert = BertModel(BertConfig(num_hidden_layers=6))

    def forward(self, tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return self.bert(tokens, attention_mask=mask).last_hidden_state


def varying(side: Side) -> Step:
    """Six layers of BERT on three padded batches, each of another size."""
    model, batches = Encoder().bfloat16().eval(), []
    for rows, length in [(32, 200), (7, 77), (64, 411)]:
        tokens, lengths = torch.randint(30000, (rows, length)), torch.randint(length // 2, length, (rows, 1))
        batches.append((tokens, (torch.arange(length) < lengths).long()))
    run = side.for_inference(model, batches[0], varies=True)
    return torch.no_grad()(lambda: [run(*batch) for batch in batches][-1])


class HiddenStates(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.model(tokens, use_cache=False).last_hidden_state


def experts(side: Side) -> Step:
    """Two layers of Qwen3-30B-A3B on 4,096 tokens, each of which goes to 8 of 128 experts."""
    from transformers import Qwen3MoeConfig, Qwen3MoeModel

    model = in_bfloat16(lambda: Qwen3MoeModel(Qwen3MoeConfig(num_hidden_layers=2, vocab_size=32000, head_dim=128)))
    return inference_step(side, HiddenStates(model), torch.randint(32000, (1, 4096)))


def window(side: Side) -> Step:
    """Two layers of Gemma 2 2B on 4,096 tokens, one with a window of 1,024. Only its `eager` attention has the caps."""
    from transformers import Gemma2Config, Gemma2Model

    config = Gemma2Config(num_hidden_layers=2, vocab_size=32000, sliding_window=1024, attn_implementation="eager")
    return inference_step(side, HiddenStates(Gemma2Model(config)), torch.randint(32000, (1, 4096)))


def train_on_text(side: Side, model: nn.Module, words: int, shape: tuple[int, int]) -> Step:
    tokens = torch.randint(words, shape)
    return side.training_step(model, lambda run: run(tokens, labels=tokens).loss)


def train_gpt2(side: Side) -> Step:
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_layer=4, vocab_size=50304, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, use_cache=False)
    return train_on_text(side, GPT2LMHeadModel(config), 50000, (8, 1024))


def train_llama(side: Side, with_lora: bool = False) -> Step:
    model = llama(2, 32000, use_cache=False)
    if with_lora:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False))
    return train_on_text(side, model, 32000, (4, 2048))


def train_on_images(side: Side, name: str, count: int, layout: torch.memory_format) -> Step:
    import torchvision

    model = torchvision.models.get_model(name).to(memory_format=layout)
    images, labels = torch.randn(count, 3, 224, 224).to(memory_format=layout), torch.randint(1000, (count,))
    return side.training_step(model, lambda run: F.cross_entropy(run(images), labels))


JOBS: dict[str, Callable[[Side], Step]] = {
    "decode_1": functools.partial(decode, batch=1),
    "decode_32": functools.partial(decode, batch=32),
    "decode_int4": functools.partial(decode, batch=1, in_int4=True),
    "decode_int4_all": functools.partial(decode, batch=1, in_int4=True, with_last=True),
    "generate": generate,
    "generate_api": functools.partial(generate, through_api=True),
    "varying": varying,
    "experts": experts,
    "window": window,
    "train_gpt2": train_gpt2,
    "train_llama": train_llama,
    "train_lora": functools.partial(train_llama, with_lora=True),
    "train_resnet": functools.partial(train_on_images, name="resnet18", count=128, layout=torch.channels_last),
    "train_vit": functools.partial(train_on_images, name="vit_b_16", count=64, layout=torch.contiguous_format),
}


def seconds_of(step: Step, in_all: float, most_calls: int = 1 << 30) -> list[float]:
    seconds: list[float] = []
    while sum(seconds) < in_all and len(seconds) < most_calls:
        start = time.perf_counter()
        step()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return seconds


def profiled(step: Step) -> dict[str, Any]:
    """A call's time on the device, and the kernels that take longest."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    kernels = sorted(profile.key_averages(), key=lambda kernel: -kernel.device_time_total)
    return {
        "device_ms": round(sum(kernel.device_time_total for kernel in kernels) / 1e3, 3),
        "top": [(it.key[:70], it.count, round(it.device_time_total / 1e3, 3)) for it in kernels[:32]],
    }


def timed(step: Step, parent: Connection, profiles: bool = True) -> dict[str, Any]:
    """In the turns of `time_in_turns`: the median call, and the peaks of memory.

    Only `reserved_gb` counts all the memory of CUDA graphs.
    """
    parent.recv()
    seconds_of(step, 1.5, most_calls=60)  # with the GPU to itself, a back end may choose anew how to launch
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    seconds: list[float] = []
    for _ in range(ROUNDS):
        parent.send({})
        parent.recv()
        seconds += seconds_of(step, 1 / ROUNDS)
    figures = {
        "ms": round(1e3 * statistics.median(seconds), 3),
        "peak_gb": round(torch.cuda.max_memory_allocated() / 1e9, 2),
        "reserved_gb": round(torch.cuda.max_memory_reserved() / 1e9, 2),
    }
    return figures | profiled(step) if profiles else figures


def work(job: str, side: Side, profiles: bool, parent: Connection) -> None:
    """Reports once it is built and warm, waits for its turn, and reports its times."""
    try:
        torch.manual_seed(0)
        start = time.monotonic()
        with warnings.catch_warnings(record=True) as heard:
            with torch.device("cuda"):
                step = JOBS[job](side)
            torch.cuda.empty_cache()  # the others need the room
            step()
            torch.cuda.synchronize()
            first_s = round(time.monotonic() - start, 1)
            sample = [step() for _ in range(3)][-1].flatten()[: 1 << 22].float().cpu().numpy()
        ours = [text[:400] for warning in heard if "kernel" in (text := str(warning.message)).lower()]
        parent.send({"device": torch.cuda.get_device_name(), "first_s": first_s, "warnings": ours, "sample": sample})
        parent.send(timed(step, parent, profiles))
    except Exception:
        parent.send({"error": traceback.format_exc()[-1500:]})


def report_from(worker: Connection, seconds: float) -> dict[str, Any]:
    try:
        return worker.recv() if worker.poll(max(seconds, 0)) else {"error": "no result in time"}
    except EOFError:
        return {"error": "the process died"}


def time_in_turns(rows: dict[Any, dict[str, Any]], workers: dict[Any, Connection]) -> None:
    """Adds each one's figures to its row. A host's speed drifts, so every round goes through them all."""
    for _ in range(1 + ROUNDS):
        for key, worker in workers.items():
            if "error" not in rows[key]:
                worker.send("go")
                rows[key].update(report_from(worker, 300))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results")
    parser.add_argument("jobs", nargs="+", choices=JOBS)
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES[:3])
    parser.add_argument("--only-ours", nargs="+", choices=JOBS, default=[], help="further jobs, with no other side")
    parser.add_argument("--times-only", action="store_true", help="with no profile of the kernels")
    parser.add_argument("--budget", type=float, help="seconds of tuning, with `optimize` in the place of `compile`")
    parser.add_argument("--deadline", type=float, default=900, help="seconds for all the builds")
    options = parser.parse_args()
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "3")

    context, workers, rows = multiprocessing.get_context("spawn"), {}, {}
    keys = [(job, side) for job in options.jobs for side in SIDES if side in options.sides]
    for key in [*keys, *((job, "ours") for job in options.only_ours)]:
        ours, theirs = context.Pipe()
        process = context.Process(
            target=work, args=(key[0], Side(key[1], options.budget), not options.times_only, theirs)
        )
        process.start()
        theirs.close()
        workers[key] = process, ours
    deadline = time.monotonic() + options.deadline
    for (job, side), (process, pipe) in workers.items():
        rows[job, side] = {"job": job, "side": side, **report_from(pipe, deadline - time.monotonic())}
        if "error" in rows[job, side]:
            process.kill()

    samples = {key: torch.from_numpy(row.pop("sample")) for key, row in rows.items() if "sample" in row}
    time_in_turns(rows, {key: pipe for key, (_, pipe) in workers.items()})
    with open(options.results, "w") as results:
        for (job, side), row in rows.items():
            if (job, side) in samples and (wanted := samples.get((job, "eager"))) is not None:
                row["off_eager"] = float((samples[job, side] - wanted).norm() / wanted.norm())
            print(json.dumps(row), file=results, flush=True)
            print({name: value for name, value in row.items() if name != "top"}, flush=True)


if __name__ == "__main__":
    main()
