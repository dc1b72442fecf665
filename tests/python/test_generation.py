"""transformers' `generate` on a compiled model. In float32, greedy tokens are eager's."""

import copy
import pickle
from unittest import mock

import pytest
import torch
import transformers as T
from emitted import DEVICE

import kernelwright
from kernelwright.remembered import Encoding

pytestmark = pytest.mark.filterwarnings("error:.*(Kernelwright|unverified)")

# Large weights, so that each token depends on those before it.
TINY = {"hidden_size": 16, "intermediate_size": 32, "head_dim": 8, "vocab_size": 40, "initializer_range": 0.5}
TINY |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
TINY |= {"pad_token_id": 0, "eos_token_id": None}


def padded(rows, length):
    """All but the first row have padding on the left."""
    mask = torch.ones(rows, length, dtype=torch.long, device=DEVICE)
    mask[1:, :2] = 0
    return {"input_ids": torch.randint(1, 40, mask.shape, device=DEVICE) * mask, "attention_mask": mask}


def tiny(configuration):
    torch.manual_seed(0)
    model = T.AutoModelForCausalLM.from_config(configuration).to(DEVICE).eval()
    return model, kernelwright.compile(model, {**padded(2, 4), "use_cache": False})


def check_tokens(fast, model, inputs, count, **settings):
    settings |= {"max_new_tokens": count, "do_sample": False}
    assert torch.equal(fast.generate(**inputs, **settings), model.generate(**inputs, **settings, disable_compile=True))


def test_two_sizes_of_prompt_are_enough_to_serve_any(tmp_path):
    model, fast = tiny(T.LlamaConfig(**TINY))
    check_tokens(fast, model, padded(2, 4), 3)
    check_tokens(fast, model, padded(3, 5), 2)
    built = len(fast.builds)
    for twin in (fast, copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        check_tokens(twin, model, padded(4, 3), 3)
        assert len(twin.builds) == built
    fast.save_pretrained(tmp_path)
    torch.testing.assert_close(
        T.AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE).state_dict(), model.state_dict()
    )


@pytest.mark.parametrize(
    ("configuration", "cache"),
    [
        (T.Qwen2Config(**TINY), "static"),
        (T.Gemma2Config(**TINY, sliding_window=4), "dynamic"),
        (T.MixtralConfig(**TINY, num_local_experts=4), "static"),
    ],
    ids=["qwen", "gemma", "mixtral"],
)
def test_a_model_from_its_configuration(configuration, cache):
    model, fast = tiny(configuration)
    check_tokens(fast, model, padded(2, 4), 6, cache_implementation=cache)
    assert 1 < len(fast.builds) <= 4


class Stepper(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model, self.cache = model, T.StaticCache(model.config, max_cache_len=8)

    def forward(self, tokens):
        return self.model(tokens, past_key_values=self.cache).logits


@torch.no_grad()
def test_a_module_may_hold_a_static_cache_that_has_no_tensors_yet():
    model = T.AutoModelForCausalLM.from_config(T.LlamaConfig(**TINY)).to(DEVICE).eval()
    tokens = torch.randint(40, (2, 3), device=DEVICE)
    fast = kernelwright.compile(Stepper(model), tokens[:, :1])
    for _ in range(2):
        steps = [fast(token.contiguous()) for token in tokens.split(1, 1)]
        torch.testing.assert_close(torch.cat(steps, 1), model(tokens).logits, atol=1e-4, rtol=1e-4)
        assert fast.cache.get_seq_length() == 3
        fast.cache.reset()
    assert len(fast.builds) == 1


@pytest.mark.download
@pytest.mark.parametrize(
    ("kind", "name"), [("CausalLM", "openai-community/gpt2"), ("Seq2SeqLM", "google-t5/t5-small")], ids=["gpt2", "t5"]
)
def test_a_checkpoint_of_a_language_model(kind, name):
    model = getattr(T, f"AutoModelFor{kind}").from_pretrained(name).to(DEVICE).eval()
    tokens = T.AutoTokenizer.from_pretrained(name)("translate English to German: Good morning", return_tensors="pt")
    tokens = tokens.to(DEVICE)
    example = {**tokens, "decoder_input_ids": tokens.input_ids} if model.config.is_encoder_decoder else tokens
    check_tokens(kernelwright.compile(model, example), model, tokens, 4)


@pytest.mark.download
def test_a_checkpoint_of_whisper():
    model = T.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny").to(DEVICE).eval()
    tone = torch.sin(torch.arange(16000) * 0.2).numpy()
    extractor = T.AutoFeatureExtractor.from_pretrained("openai/whisper-tiny")
    sound = extractor(tone, sampling_rate=16000, return_tensors="pt").to(DEVICE)
    fast = kernelwright.compile(model, {**sound, "decoder_input_ids": torch.tensor([[50258]], device=DEVICE)})
    check_tokens(fast, model, sound, 4, language="en")


def test_a_static_cache_is_encoded_once_for_all_the_steps_that_leave_it_as_it_is():
    model, fast = tiny(T.LlamaConfig(**TINY))
    with mock.patch.object(Encoding, "keep", autospec=True, side_effect=Encoding.keep) as kept:
        check_tokens(fast, model, padded(1, 3), 6, cache_implementation="static", min_new_tokens=6)
    assert 1 <= kept.call_count <= 2
