"""A generator with BatchNorm, dropout and a frozen layer."""

from torch import nn

from tiger_gan.models.generator import Generator


class Regularised(Generator):
    def __init__(self, **settings):
        super().__init__(**settings)
        self.to_rgb = nn.Sequential(nn.BatchNorm2d(settings["width"]), nn.Dropout2d(0.1), self.to_rgb)
        self.stem.requires_grad_(False)
