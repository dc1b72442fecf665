"""torchvision's ViT-B/16, with random weights."""

import torch
import torchvision

batch_size = 32
side = 224


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.network = torchvision.models.vit_b_16(image_size=side)
        torch.nn.init.normal_(self.network.heads.head.weight, std=0.02)  # it starts at zero, and so would the output

    def forward(self, images):
        return self.network(images)


def get_inputs():
    return [torch.randn(batch_size, 3, side, side)]
