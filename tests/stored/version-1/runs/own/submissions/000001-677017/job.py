"""A job whose block is defined beside its recipe."""

from torch import nn

from forge_ray import main
from forge_ray.config import Job, Model

SCALE = 0.5


class Mixer(nn.Module):
    def __init__(self, sizes, layer):
        super().__init__()
        self.mix = nn.Linear(sizes.dim, sizes.dim)

    def forward(self, x, positions):
        return x + SCALE * self.mix(x).tanh()


def recipe():
    return Job(model=Model(block=Mixer))


if __name__ == "__main__":
    main(recipe)
