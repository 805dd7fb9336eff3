"""Gated ABMIL as it is usually written, for the baselines."""

from torch import nn


class UsualABMIL(nn.Module):
    """The same layers and dropout as pcmil's."""

    def __init__(self, width):
        super().__init__()
        self.embed = nn.Sequential(nn.Dropout(0.1), nn.Linear(width, 512), nn.ReLU())
        self.content = nn.Sequential(nn.Linear(512, 384), nn.Tanh(), nn.Dropout(0.25))
        self.gate = nn.Sequential(nn.Linear(512, 384), nn.Sigmoid(), nn.Dropout(0.25))
        self.score, self.head = nn.Linear(384, 1), nn.Linear(512, 1)

    def forward(self, features):
        hidden = self.embed(features)
        attention = self.score(self.content(hidden) * self.gate(hidden)).softmax(dim=0)
        return self.head(attention.T @ hidden)[0]
