"""Ops that treat each entry alone."""

import math

import numpy as np

WORD = 2**64


def relu(x):
    return np.where(x <= 0, 0, x)


def relu_backward(dy, x):
    return np.where(x <= 0, 0, dy)


def keep_mask(positions, p, seed, offset=0):
    """The frozen definition of dropout's mask, as in docs/design.md."""
    origin = (seed + 0x9E3779B97F4A7C15) % WORD
    for multiplier in (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53):
        origin = (origin ^ origin >> 33) * multiplier % WORD
    origin ^= origin >> 33
    counter = np.atleast_1d(positions).astype(np.uint64) + np.uint64((origin + offset) % WORD)
    key = ((counter >> 32) + 1) * 0x9E3779B97F4A7C15
    key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9
    key = (key ^ key >> 27) * 0x94D049BB133111EB
    key ^= key >> 31
    bits = counter.astype(np.uint32) + key.astype(np.uint32)
    bits = (bits ^ bits >> 17) * 0xED5AD4BB
    bits = ((bits ^ bits >> 11) + (key >> 32).astype(np.uint32)) * 0xAC4C1B51
    bits = (bits ^ bits >> 15) * 0x31848BAB
    return (bits >> 8 >= math.ceil(p * 2**24)).reshape(np.shape(positions))


def dropout(x, p=0.5, training=True, seed=None, offset=0):
    if not training or p == 0:
        return x.copy()
    kept = keep_mask(np.arange(x.size).reshape(x.shape), p, seed, offset)
    return np.where(kept, x / (1 - p) if p < 1 else 0, 0)


def dropout_backward(dy, x, **options):
    return dropout(dy, **options)
