"""The sequence example's whole network, beside the same one in PyTorch."""

import sys
from pathlib import Path

import autograd
import numpy as np
import torch
import torch.nn.functional as F

from harness import Sides, assert_agree, row

sys.path.append(str(Path(__file__).parents[2] / "examples"))
import sequence


def _torch_loss(parameters, x, y, p):
    x = x + parameters["position"][0]
    projected = F.linear(x, *parameters["project"]).unflatten(-1, (3, sequence.HEADS, -1))
    heads = F.scaled_dot_product_attention(*projected.permute(2, 0, 3, 1, 4), dropout_p=p)
    x = x + F.linear(heads.transpose(1, 2).flatten(2), *parameters["mix"])
    for number, (channels, kernel, dilation) in enumerate(sequence.CONVOLUTIONS):
        padded = F.pad(x.mT, ((kernel - 1) * dilation, 0))
        x = F.conv1d(padded, *parameters[f"conv{number}"], dilation=dilation).mT
        x = F.layer_norm(x, (channels,), *parameters[f"norm{number}"])
    for number in range(len(sequence.LAYERS)):
        x = F.linear(F.relu(x) if number else x, *parameters[f"linear{number}"])
    return F.mse_loss(x, y)


def step(batch, p):
    """The loss's gradient for every parameter."""
    rng = np.random.default_rng(0)
    parameters, (x, y) = sequence.initial_parameters(rng, 4096), sequence.make_batch(rng, 4096)
    x, y = x[:batch], y[:batch]
    leaves = {name: [torch.tensor(each, requires_grad=True) for each in arrays] for name, arrays in parameters.items()}

    def ours(p=p):
        return sequence.flattened(autograd.grad(sequence.loss)(parameters, x, y, p))

    def theirs(p=p):
        error = _torch_loss(leaves, torch.from_numpy(x), torch.from_numpy(y), p)
        return torch.autograd.grad(error, sequence.flattened(leaves))

    def check():
        """As one vector: the keys' bias has no effect, so its gradient alone is all rounding."""
        assert_agree(*[np.concatenate([np.ravel(each) for each in side(0.0)]) for side in (ours, theirs)])

    return Sides(ours, {"PyTorch": theirs}, check=check)


# One sequence, since under dropout PyTorch holds every weight: several GiB for the example's batch.
TABLES = {
    "models": [
        row("sequence network step, 4,096 steps, dropout 0.2", 5, step, 1, sequence.DROPOUT, headline=True),
        row("sequence network step, 4,096 steps, no dropout", 1, step, 1, 0.0),
    ]
}
