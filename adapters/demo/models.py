"""The demo's digit classifiers. NumPy trains them at the start, in a fraction of a second."""

from dataclasses import dataclass, replace

import numpy as np

from armful.adapters.demo.images import CONTEXTS, Dataset, simulate_photos
from armful.engine.core.arrays import Floats

_HIDDEN_UNIT_COUNT = 256
_RIDGE_PENALTY = 1.0


@dataclass(frozen=True)
class Classifier:
    """A linear classifier on the pixels or, with `hidden_weights`, on a layer of random ReLUs."""

    weights: Floats
    hidden_weights: Floats | None = None

    def predict(self, image: Floats) -> int:
        """Return the digit in `image`, which has 64 pixels."""
        return int((_compute_features(image[None], self.hidden_weights) @ self.weights).argmax())


def train_models(digits: Dataset, rng: np.random.Generator) -> dict[str, Classifier]:
    """Return a model for each arm. general-v1 is linear, and sees few photos."""
    photos = {context: simulate_photos(digits, context, 2, rng) for context in CONTEXTS}
    all_photos = Dataset(*map(np.concatenate, zip(*photos.values(), strict=True)))

    def train_network(dataset: Dataset) -> Classifier:
        hidden_weights = rng.normal(0, 0.3, (64, _HIDDEN_UNIT_COUNT))
        biases = -dataset.images.mean(axis=0) @ hidden_weights
        return _train_classifier(dataset, np.vstack([hidden_weights, biases]))

    network = train_network(all_photos)
    is_pruned = rng.random(network.weights.shape) < 0.7
    return {
        "general-v1": _train_classifier(Dataset(all_photos.images[::11], all_photos.labels[::11])),
        "night": train_network(photos["night"]),
        "rain": train_network(photos["rain"]),
        "general-v2": network,
        "pruned": replace(network, weights=np.where(is_pruned, 0.0, network.weights)),
    }


def _train_classifier(dataset: Dataset, hidden_weights: Floats | None = None) -> Classifier:
    """Fit the output weights to one-hot labels by ridge regression."""
    features = _compute_features(dataset.images, hidden_weights)
    covariance = features.T @ features + _RIDGE_PENALTY * np.eye(features.shape[1])
    weights = np.linalg.solve(covariance, features.T @ np.eye(10)[dataset.labels])
    return Classifier(weights.astype(np.float64), hidden_weights)


def _compute_features(images: Floats, hidden_weights: Floats | None) -> Floats:
    inputs = np.concatenate([images, np.ones((len(images), 1))], axis=1)
    return inputs if hidden_weights is None else np.maximum(inputs @ hidden_weights, 0.0)
