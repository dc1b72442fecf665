"""Writes 24 architectures from timm, torchvision, transformers and diffusers as tasks, with random weights.

    python benchmarks/networks.py DIR
    kernelwright bench DIR --only 'studied/*' --eval --precision bf16 --peers graphs    # and 'unseen/*'

Work on the compiler may look at the `studied` half. The `unseen` half is only measured, and shows how far that work
carries over. Each half has the same mix of kinds.
"""

import sys
from dataclasses import dataclass
from pathlib import Path

TASK = """import torch
import {package}

batch_size = {batch_size}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.network = {package}.{constructor}

    def forward(self, {parameters}):
        return self.network({parameters}){result}


def get_inputs():
    return [{inputs}]
"""


@dataclass
class Network:
    package: str
    constructor: str
    inputs: dict[str, str]
    result: str = ""
    batch_size: int = 32

    def task(self) -> str:
        listed = {"parameters": ", ".join(self.inputs), "inputs": ", ".join(self.inputs.values())}
        return TASK.format(**vars(self) | listed)


def normal(*sizes: int) -> str:
    return f"torch.randn(batch_size, {', '.join(map(str, sizes))})"


def timm(name: str) -> Network:
    return Network("timm", f'create_model("{name}")', {"images": normal(3, 224, 224)})


def torchvision(name: str) -> Network:
    return Network("torchvision", f"models.{name}()", {"images": normal(3, 224, 224)})


def transformers(model: str, config: str, batch_size: int, **inputs: str) -> Network:
    return Network("transformers", f"{model}(transformers.{config})", inputs, ".last_hidden_state", batch_size)


def text(model: str, config: str, batch_size: int = 16, length: int = 512) -> Network:
    return transformers(model, config, batch_size, tokens=f"torch.randint(3, 30000, (batch_size, {length}))")


def diffusers(constructor: str, batch_size: int, **inputs: str) -> Network:
    return Network("diffusers", constructor, inputs, ".sample", batch_size)


DECODER = "hidden_size=2048, intermediate_size=5632, num_hidden_layers=4, num_key_value_heads=4, use_cache=False"
STEPS = "torch.randint(1000, (batch_size,))"
HALVES = {
    "studied": {
        "resnet50": torchvision("resnet50"),
        "convnext": timm("convnext_tiny"),
        "efficientnet": timm("efficientnet_b0"),
        "mobilenet_v2": torchvision("mobilenet_v2"),
        "vgg": torchvision("vgg16"),
        "vit": timm("vit_base_patch16_224"),
        "swin": timm("swin_tiny_patch4_window7_224"),
        "bert": text("BertModel", "BertConfig()"),
        "gpt2": text("GPT2Model", "GPT2Config(use_cache=False)", 8, 1024),
        "llama": text("LlamaModel", f"LlamaConfig(num_attention_heads=16, {DECODER})", 4, 1024),
        "whisper_encoder": transformers(
            "models.whisper.modeling_whisper.WhisperEncoder", "WhisperConfig()", 16, features=normal(80, 3000)
        ),
        "unet": diffusers(
            "UNet2DModel(sample_size=64, block_out_channels=(128, 256, 256, 512), layers_per_block=1)",
            16,
            images=normal(3, 64, 64),
            steps=STEPS,
        ),
    },
    "unseen": {
        "resnext": torchvision("resnext50_32x4d"),
        "convnext_v2": timm("convnextv2_nano"),
        "regnet": timm("regnety_016"),
        "mobilenet_v3": torchvision("mobilenet_v3_large"),
        "repvgg": timm("repvgg_a2"),
        "mixer": timm("mixer_b16_224"),
        "beit": timm("beit_base_patch16_224"),
        "roberta": text("RobertaModel", "RobertaConfig(max_position_embeddings=514)"),
        "t5_encoder": text("T5EncoderModel", "T5Config()"),
        "qwen3": text("Qwen3Model", f"Qwen3Config(num_attention_heads=16, {DECODER})", 4, 1024),
        "clip_vision": transformers("CLIPVisionModel", "CLIPVisionConfig()", 128, images=normal(3, 224, 224)),
        "dit": diffusers(
            "DiTTransformer2DModel(num_layers=6)", 16, latents=normal(4, 32, 32), steps=STEPS, labels=STEPS
        ),
    },
}


def main(folder: str) -> None:
    for half, networks in HALVES.items():
        Path(folder, half).mkdir(parents=True, exist_ok=True)
        for name, network in networks.items():
            Path(folder, half, f"{name}.py").write_text(network.task())


if __name__ == "__main__":
    main(*sys.argv[1:])
