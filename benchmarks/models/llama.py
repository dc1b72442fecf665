"""A decoder from transformers in Llama's style, with grouped queries and random weights."""

import torch
import transformers

batch_size = 4
length = 1024
layers = 8
hidden = 2048


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        config = transformers.LlamaConfig(
            hidden_size=hidden,
            intermediate_size=hidden * 11 // 4,
            num_hidden_layers=layers,
            num_attention_heads=hidden // 128,
            num_key_value_heads=hidden // 256,
        )
        self.network = transformers.LlamaForCausalLM(config)

    def forward(self, tokens):
        return self.network(tokens, use_cache=False).logits


def get_inputs():
    return [torch.randint(32000, (batch_size, length))]
