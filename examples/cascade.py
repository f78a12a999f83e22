"""A reader of noisy digits that learns when a cheap model is enough, and when to run a costly one.

    armful serve --config examples/cascade.toml     # in one terminal
    python examples/cascade.py                      # in another
    python examples/cascade.py --trace digits.csv   # or record every model's outcome, for replay

The digits come with scikit-learn: E. Alpaydin and C. Kaynak, "Optical Recognition of
Handwritten Digits", UCI Machine Learning Repository, CC BY 4.0. The noise is simulated.
"""

import argparse

import numpy as np
from sklearn.datasets import load_digits
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.model_selection import train_test_split
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from armful import StagedDevice


def simulate_photos(images, rng):
    """Some photos are far noisier than others."""
    noise = rng.uniform(0, 0.2, (len(images), 1))
    return images / 16 + noise * rng.standard_normal(images.shape)


def create_thumbnails(photos):
    return photos.reshape(-1, 4, 2, 4, 2).sum(axis=(2, 4)).reshape(-1, 16)


def train_models(images, labels, rng):
    photos = simulate_photos(np.tile(images, (4, 1)), rng), np.tile(labels, 4)
    tiny = make_pipeline(FunctionTransformer(create_thumbnails), LinearDiscriminantAnalysis())
    return {
        "tiny": tiny.fit(*photos),
        "small": LinearDiscriminantAnalysis().fit(*photos),
        "large": KNeighborsClassifier(3, algorithm="brute").fit(images / 16, labels),
    }


def prepare_stream(rounds, seed):
    """The models, and a stream of photos with their labels, of digits that no model has seen."""
    rng = np.random.default_rng(seed)
    train_images, test_images, train_labels, test_labels = train_test_split(
        *load_digits(return_X_y=True), train_size=900, random_state=0
    )
    models, indices = (
        train_models(train_images, train_labels, rng),
        rng.integers(len(test_images), size=rounds),
    )
    return models, simulate_photos(test_images[indices], rng), test_labels[indices]


def run_device(models, photos, labels, broker, name):
    correct_count = 0
    with StagedDevice("cascade", name, broker=broker) as device:
        for photo, label in zip(photos, labels, strict=True):
            # This stream runs far faster than a camera's, so wait for each plan.
            if not device.fresh(timeout=30):
                raise SystemExit(f"No engine answers at {broker}. Start `armful serve` first.")
            round_, answers = device.begin(), {}
            for action in round_:
                probabilities = models[action].predict_proba(photo[None])[0]
                answers[action] = probabilities.argmax()
                round_.saw(probabilities.max())
            correct_count += answers[round_.ran[-1]] == label
            device.report(round_, {action: answer != label for action, answer in answers.items()})
    print(f"Read {correct_count} of {len(labels)} digits. `armful status` shows what it cost.")


def write_trace(models, photos, labels, path):
    columns = {}
    for action, model in models.items():
        probabilities = model.predict_proba(photos)
        columns[f"{action}.feedback"] = probabilities.max(axis=1)
        columns[f"{action}.loss"] = probabilities.argmax(axis=1) != labels
    rows = np.column_stack(list(columns.values()))
    np.savetxt(path, rows, "%.9g", ",", header=",".join(columns), comments="")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--broker", default="mqtt://127.0.0.1:1883")
    parser.add_argument("--device", default="reader-1")
    parser.add_argument("--rounds", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--trace", help="write every model's outcome here, and serve nothing")
    options = parser.parse_args()

    stream = prepare_stream(options.rounds, options.seed)
    if options.trace:
        write_trace(*stream, options.trace)
    else:
        run_device(*stream, options.broker, options.device)


if __name__ == "__main__":
    main()
