"""A stack of square linear layers. Calling the model gives the loss."""

import torch
import torch.nn.functional as F
from torch import nn

from scaling.config.settings import MlpShape


class MLP(nn.Module):
    def __init__(self, shape: MlpShape) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(shape.width, shape.width), nn.GELU())
            for _ in range(shape.layers)
        )
        self.head = nn.Linear(shape.width, shape.classes)
        for weight in self.blocks.parameters():
            if weight.dim() > 1:
                nn.init.kaiming_normal_(weight)  # under the default the signal fades with depth

    def forward(self, x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        for block in self.blocks:
            x = block(x)
        return F.cross_entropy(self.head(x), labels)
