"""torchvision's ResNet-50, with random weights."""

import torch
import torchvision

batch_size = 32
side = 224


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.network = torchvision.models.resnet50()

    def forward(self, images):
        return self.network(images)


def get_inputs():
    return [torch.randn(batch_size, 3, side, side)]
