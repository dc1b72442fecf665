"""Loads each format that `dataset build` wrote, and takes a step of fine-tuning and one of DPO with TRL, on the CPU.

python benchmarks/training_step.py DIR

It needs `datasets` and `trl`. The model is tiny and random, and its tokens are bytes, so nothing is downloaded.
"""

import math
import sys
import tempfile
from pathlib import Path

import datasets
import tokenizers
import transformers
import trl

TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}>{{ message.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def byte_tokenizer():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<end>", pad_token="<pad>", chat_template=TEMPLATE
    )


def tiny_model(tokenizer):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes))


def step(trainer_class, config_class, rows, **more):
    """Gives the loss."""
    tokenizer = byte_tokenizer()
    model = tiny_model(tokenizer)
    before = model.lm_head.weight.detach().clone()
    with tempfile.TemporaryDirectory() as folder:
        settings = {"max_steps": 1, "per_device_train_batch_size": 1, "max_length": 4096, "learning_rate": 1e-3}
        config = config_class(folder, use_cpu=True, bf16=False, save_strategy="no", report_to=[], **settings)
        loss = trainer_class(model, args=config, train_dataset=rows, processing_class=tokenizer, **more).train()[1]
    assert math.isfinite(loss) and not model.lm_head.weight.equal(before)
    return loss


if __name__ == "__main__":
    loaded = {
        card.parent.name: datasets.load_dataset(str(card.parent)) for card in Path(sys.argv[1]).glob("*/README.md")
    }
    print({name: splits.num_rows for name, splits in loaded.items()})
    for name in ("chat", "conversations"):
        print(name, "loss:", step(trl.SFTTrainer, trl.SFTConfig, loaded[name]["train"]))
    reference = tiny_model(byte_tokenizer())
    print("preference loss:", step(trl.DPOTrainer, trl.DPOConfig, loaded["preference"]["train"], ref_model=reference))
