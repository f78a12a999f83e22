"""A camera that reads digits while its weather drifts, with capacity for two of six models.

    armful serve --config examples/cameras.toml     # in one terminal
    python examples/cameras.py                      # in another
    python examples/cameras.py --trace digits.csv   # or record every model's losses, for replay

The digits come with scikit-learn: E. Alpaydin and C. Kaynak, "Optical Recognition of
Handwritten Digits", UCI Machine Learning Repository, CC BY 4.0. The weather is simulated.
"""

import argparse

import numpy as np
from scipy import ndimage
from sklearn.datasets import load_digits
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.tree import DecisionTreeClassifier

from armful import Device

WEATHER = {
    "day": lambda images: images,
    "night": lambda images: 0.35 * images,
    "rain": lambda images: ndimage.gaussian_filter(images, (0, 0.9, 0.9)) + 0.2,
    "tilted": lambda images: ndimage.rotate(images, 30, axes=(1, 2), reshape=False, order=1),
}


def split_digits():
    """Return the training images, the test images, and the labels of each."""
    digits = load_digits()
    return train_test_split(digits.images, digits.target, test_size=0.5, random_state=0)


def simulate_photos(images, weather, rng):
    altered = WEATHER[weather](images / 16)
    return (altered + rng.normal(0, 0.06, altered.shape)).reshape(len(images), -1)


def train_models(images, labels, rng):
    """A specialist for each weather, a generalist, and a tiny tree."""
    photos = {weather: simulate_photos(images, weather, rng) for weather in WEATHER}
    training_set = np.vstack(list(photos.values())), np.tile(labels, len(photos))
    models = {
        "tiny": DecisionTreeClassifier(max_depth=6, random_state=0).fit(*training_set),
        "general": LogisticRegression(max_iter=1000).fit(*training_set),
    }
    return models | {w: LinearDiscriminantAnalysis().fit(x, labels) for w, x in photos.items()}


def generate_stream(images, labels, steps, rng):
    """Yield (photo, label). Each kind of weather lasts a while, and fades into the next."""
    kinds = [*rng.permutation(list(WEATHER)), *rng.permutation(list(WEATHER))]
    for step in range(steps):
        period = np.clip(step / steps * len(kinds) + rng.normal(0, 0.08), 0, len(kinds) - 1)
        index = rng.integers(len(images))
        yield simulate_photos(images[[index]], kinds[int(period)], rng), labels[index]


def compute_loss(model, photo, label):
    """The probability that the model gave to the wrong digits."""
    return 1 - model.predict_proba(photo)[0, label]


def run_device(models, stream, broker, name):
    def load_model(arm):
        return models[arm.name]  # a real camera would open arm.path here

    def score_all(sample):
        return {
            arm: compute_loss(model, *sample) for arm, model in models.items()
        }  # typically remote

    correct_count = served_count = 0
    with Device("cams", name, broker=broker, load=load_model, score_all=score_all) as device:
        for photo, label in stream:
            # This stream runs far faster than a camera's, so wait for each decision.
            if not device.fresh(timeout=30):
                raise SystemExit(f"No engine answers at {broker}. Start `armful serve` first.")
            if pick := device.pick((photo, label)):
                served_count += 1
                correct_count += pick.model.predict(photo)[0] == label
                device.report(
                    pick, {arm: compute_loss(m, photo, label) for arm, m in pick.models.items()}
                )
    print(f"Read {correct_count} of {served_count} digits. `armful status` shows what it cost.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--broker", default="mqtt://127.0.0.1:1883")
    parser.add_argument("--device", default="camera-1")
    parser.add_argument("--steps", type=int, default=4000)
    parser.add_argument("--trace", help="write every model's losses here, and serve nothing")
    options = parser.parse_args()

    rng = np.random.default_rng(0)
    train_images, test_images, train_labels, test_labels = split_digits()
    models = train_models(train_images, train_labels, rng)
    stream = generate_stream(test_images, test_labels, options.steps, rng)
    if options.trace:
        rows = [[compute_loss(model, *sample) for model in models.values()] for sample in stream]
        np.savetxt(options.trace, rows, "%.3f", ",", header=",".join(models), comments="")
    else:
        run_device(models, stream, options.broker, options.device)


if __name__ == "__main__":
    main()
