"""Three cameras with different memory budgets serve ONNX models that they download over HTTP.

    python examples/onnx_cameras.py build models    # writes the models and models/armful.toml
    armful serve --config models/armful.toml        # in one terminal
    python examples/onnx_cameras.py serve models    # in another

It needs the `examples` extra. The digits come with scikit-learn: E. Alpaydin and C. Kaynak,
"Optical Recognition of Handwritten Digits", UCI Machine Learning Repository, CC BY 4.0. The
weather is simulated.
"""

import argparse
import hashlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import numpy as np
import onnxruntime
from cameras import WEATHER, simulate_photos, split_digits
from onnx import TensorProto, helper, numpy_helper

from armful import Device

MEMORY_MB = {"small": 0.25, "medium": 0.5, "large": 1.5}
CONTEXTS = ["day", "night"]


def build_nearest_neighbor_model(photos, labels):
    """Return a serialized ONNX graph that gives the label of the nearest of `photos`."""
    weights = {
        "photos": photos.astype(np.float32),
        "bias": (-0.5 * (photos**2).sum(axis=1)).astype(np.float32),
        "labels": labels.astype(np.int64),
    }
    graph = helper.make_graph(
        [
            helper.make_node("Gemm", ["photo", "photos", "bias"], ["similarity"], transB=1),
            helper.make_node("ArgMax", ["similarity"], ["nearest"], axis=1, keepdims=0),
            helper.make_node("Gather", ["labels", "nearest"], ["digit"]),
        ],
        "nearest_neighbor",
        [helper.make_tensor_value_info("photo", TensorProto.FLOAT, [None, 64])],
        [helper.make_tensor_value_info("digit", TensorProto.INT64, [None])],
        [numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)])
    return model.SerializeToString()


def build_models(directory, port):
    """Write a tiny model, two specialists, a large general model, and the app's config."""
    images, _, labels, _ = split_digits()
    rng = np.random.default_rng(0)
    photos = {weather: simulate_photos(images, weather, rng) for weather in WEATHER}
    class_means = [photos["day"][labels == digit].mean(axis=0) for digit in range(10)]
    training_sets = {
        "tiny": (np.array(class_means), np.arange(10)),
        **{context: (photos[context], labels) for context in CONTEXTS},
        "general": (np.vstack(list(photos.values())), np.tile(labels, len(photos))),
    }
    lines = ["[apps.digits]", 'fallback_arm = "tiny"']
    directory.mkdir(parents=True, exist_ok=True)
    for name, training_set in training_sets.items():
        content = build_nearest_neighbor_model(*training_set)
        (directory / f"{name}.onnx").write_bytes(content)
        lines += [
            "\n[[apps.digits.arms]]",
            f'name = "{name}"',
            f"size_mb = {len(content) / 2**20:.3f}",
            f'uri = "http://127.0.0.1:{port}/{name}.onnx"',
            f'sha256 = "{hashlib.sha256(content).hexdigest()}"',
        ]
    (directory / "armful.toml").write_text("\n".join(lines) + "\n")


def load_session(arm):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(arm.path, options)  # downloaded, verified and cached


def run_camera(name, broker, step_count):
    _, images, _, labels = split_digits()
    rng, correct_count = np.random.default_rng(0), 0
    with Device(
        "digits", name, broker=broker, load=load_session, memory_mb=MEMORY_MB[name]
    ) as device:
        for index in rng.integers(len(images), size=step_count):
            # This stream runs far faster than a camera's, so wait for each decision.
            if not device.fresh(timeout=60):
                raise SystemExit(f"No decision from {broker}. Start `armful serve` first.")
            context = rng.choice(CONTEXTS)
            inputs = {"photo": simulate_photos(images[[index]], context, rng).astype(np.float32)}
            pick = device.pick(context=context)  # never None, because of the fallback arm
            digits = {arm: session.run(None, inputs)[0] for arm, session in pick.models.items()}
            correct_count += int(digits[pick.arm][0] == labels[index])
            device.report(pick, {arm: digit != labels[index] for arm, digit in digits.items()})
        hosted = ", ".join(device.decision.arms)
    return f"{name} ({MEMORY_MB[name]} MB) read {correct_count} of {step_count}; hosts {hosted}"


class QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("command", choices=["build", "serve"])
    parser.add_argument("directory", type=Path, help="the directory of the model files")
    parser.add_argument("--port", type=int, default=8765, help="the model server's port")
    parser.add_argument("--broker", default="mqtt://127.0.0.1:1883")
    parser.add_argument("--steps", type=int, default=2000)
    options = parser.parse_args()
    if options.command == "build":
        build_models(options.directory, options.port)
        return
    handler = partial(QuietHandler, directory=options.directory)
    with ThreadingHTTPServer(("127.0.0.1", options.port), handler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        with ThreadPoolExecutor() as pool:
            run = partial(run_camera, broker=options.broker, step_count=options.steps)
            print(*pool.map(run, MEMORY_MB), sep="\n")
        server.shutdown()


if __name__ == "__main__":
    main()
