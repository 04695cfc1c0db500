"""A real depth scan as voxels: the motorcycle of the Middlebury 2014 stereo data (Scharstein and others)."""

import numpy as np
import skimage.data

# The calibration that scikit-image gives for its copy, in pixels, and in metres.
FOCAL_LENGTH, CENTRE, DISPARITY_OFFSET, BASELINE = 994.978, (254.877, 311.193), 31.086, 0.193001


def points():
    """Each pixel's depth, drop and sideways position in metres, and its colour."""
    photograph, _, disparity = skimage.data.stereo_motorcycle()
    row, column = np.nonzero(np.isfinite(disparity))
    depth = BASELINE * FOCAL_LENGTH / (disparity[row, column] + DISPARITY_OFFSET)
    rays = np.stack([np.full(len(row), FOCAL_LENGTH), row - CENTRE[0], column - CENTRE[1]], axis=1) / FOCAL_LENGTH
    return rays * depth[:, None], photograph[row, column] / np.float32(255)


def voxels(size=0.01):
    """Coordinates `(sites, 4)` in random order, whose sample is 0, and each site's colour."""
    positions, colours = points()
    cells, first = np.unique(
        np.floor((positions - positions.min(0)) / size).astype(np.int32), axis=0, return_index=True
    )
    order = np.random.default_rng(0).permutation(len(cells))
    return np.pad(cells[order], [(0, 0), (1, 0)]), colours[first[order]]
