"""The models from which the stored files were made. Their weights are formulas, so no release of torch changes them."""

import torch
from torch import nn


def wave(*shape, phase=0.0):
    return (torch.arange(torch.Size(shape).numel()) * 0.7 + phase).sin().reshape(shape)


def with_fixed_weights(model):
    with torch.no_grad():
        for index, weight in enumerate(model.parameters()):
            weight.copy_(0.4 * wave(*weight.shape, phase=index))
    return model.eval()


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.head = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Linear(4, 5)

    def forward(self, image):
        return {"scores": self.head(self.norm(self.conv(image)).relu().mean((2, 3)))}


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.gru = nn.Embedding(9, 3), nn.GRU(3, 4)

    def forward(self, ids):
        states = self.gru(self.table(ids))[0]
        return states, states[: (ids.shape[0] + 1) // 2].mean(0)


class Smoother(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("level", torch.ones(3))

    def forward(self, x):
        self.level.mul_(0.5).add_(x)
        return self.level * 2


class Eigenvectors(nn.Module):
    def forward(self, x):
        return torch.linalg.eigh(x)[1]


IMAGE, SIGNAL = wave(1, 3, 6, 5), wave(3)


def ids(length):
    return torch.arange(length)[:, None] * 2 % 9
