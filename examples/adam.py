"""The optimiser that the attention examples share."""

import numpy as np


class Adam:
    def __init__(self, parameters, rate):
        self.parameters, self.rate, self.steps = parameters, rate, 0
        self.moments = [np.zeros((2, *parameter.shape), parameter.dtype) for parameter in parameters]

    def step(self, gradients):
        self.steps += 1
        for parameter, gradient, (mean, square) in zip(self.parameters, gradients, self.moments, strict=True):
            mean += 0.1 * (gradient - mean)
            square += 0.01 * (gradient**2 - square)
            spread = np.sqrt(square / (1 - 0.99**self.steps)) + 1e-8
            parameter -= self.rate * mean / (1 - 0.9**self.steps) / spread
