"""Handwritten digits, as a camera would photograph them in each context."""

from typing import NamedTuple

import numpy as np

from armful.adapters.demo import DATA_DIRECTORY
from armful.engine.core.arrays import Floats, Ints

CONTEXTS = ("day", "night", "rain")


class Dataset(NamedTuple):
    """`images` has a row of 64 pixels for each of `labels`."""

    images: Floats
    labels: Ints


def load_digits(rng: np.random.Generator) -> tuple[Dataset, Dataset]:
    """Return a random half of the digits for training, and the other half for serving."""
    rows = rng.permutation(np.loadtxt(DATA_DIRECTORY / "images.csv.gz", np.int64, delimiter=","))
    training, serving = (
        Dataset(half[:, :-1] / 16, half[:, -1]) for half in np.array_split(rows, 2)
    )
    return training, serving


def simulate_photos(
    digits: Dataset, context: str, copy_count: int, rng: np.random.Generator
) -> Dataset:
    """Return `copy_count` noisy photos of each of `digits`: sharp, dim or smeared by `context`."""
    images = np.tile(digits.images, (copy_count, 1))
    if context == "night":
        images = 0.3 * images
    elif context == "rain":
        images = 0.3 + (images + np.roll(images, 9, axis=1) + np.roll(images, 18, axis=1)) / 5
    noise = rng.normal(0, 0.2 if context == "day" else 0.07, images.shape)
    return Dataset(images + noise, np.tile(digits.labels, copy_count))
