"""transformers' BERT-base, with random weights."""

import torch
import transformers

batch_size = 16
length = 512
layers = 12


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.network = transformers.BertModel(transformers.BertConfig(num_hidden_layers=layers))

    def forward(self, tokens):
        return self.network(tokens).last_hidden_state


def get_inputs():
    return [torch.randint(30000, (batch_size, length))]
