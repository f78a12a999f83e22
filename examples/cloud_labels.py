"""Cameras that never see a label, and a review queue that sends labels to the engine later.

    armful serve --config examples/cloud_labels.toml --http 8080   # in one terminal
    export ARMFUL_API_TOKEN=$(cat armful-state/api-token)          # in another
    python examples/cloud_labels.py
    armful savings
    armful arms

The models are simulated: each has a fixed error rate by day and by night.
"""

import argparse
import os
import random
import time
import uuid
from collections import Counter, deque
from contextlib import ExitStack

import httpx

from armful import Device

APP = "gates"
CLASSES = ["person", "car", "animal"]
ERROR_RATES = {
    "general": {"day": 0.1, "night": 0.4},
    "night": {"day": 0.3, "night": 0.05},
    "weak": {"day": 0.5, "night": 0.5},
}
CAMERA_COUNT = 3
LABEL_RATE = 0.5
LABEL_DELAY_FRAMES = 100

rng = random.Random(0)


def load_model(arm):
    def predict(true_class, context):
        is_wrong = rng.random() < ERROR_RATES[arm.name][context]
        return rng.choice([c for c in CLASSES if c != true_class]) if is_wrong else true_class

    return predict


def classify_frame(device, context):
    """On the device: serve one frame, and record every hosted model's prediction."""
    frame_id, true_class = uuid.uuid4().hex, rng.choice(CLASSES)
    # These frames come far faster than a camera's, so wait for each decision.
    if not device.fresh(timeout=60):
        raise SystemExit("No engine answers. Start `armful serve` first.")
    if pick := device.pick(context=context):
        predictions = {arm: predict(true_class, context) for arm, predict in pick.models.items()}
        device.record(pick, predictions, prediction_id=frame_id)
        return {"prediction_id": frame_id, "label": true_class}
    return None


def send_labels(client, labels):
    """In the cloud: send a batch of labels, and return the number with each status."""
    response = client.post(f"/api/v1/apps/{APP}/labels", json=labels)
    if response.is_error:
        raise SystemExit(f"The engine refused the labels: {response.json()['detail']}")
    return response.json()["counts"]


def run_fleet(devices, client, frame_count):
    review_queue, status_counts = deque(), Counter()
    for frame in range(frame_count):
        for device in devices:
            label = classify_frame(device, "night" if frame // 50 % 2 else "day")
            if label and rng.random() < LABEL_RATE:
                review_queue.append((frame, label))
        if frame % 20 == 0:
            due_labels = []
            while review_queue and review_queue[0][0] <= frame - LABEL_DELAY_FRAMES:
                due_labels.append(review_queue.popleft()[1])
            status_counts.update(send_labels(client, due_labels))
            time.sleep(0.1)  # real frames are spread over time, in which the engine applies labels
    status_counts.update(send_labels(client, [label for _, label in review_queue]))
    return status_counts


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--broker", default="mqtt://127.0.0.1:1883")
    parser.add_argument("--server", default="http://127.0.0.1:8080")
    parser.add_argument("--frames", type=int, default=1500, help="for each camera")
    arguments = parser.parse_args()
    if not (token := os.environ.get("ARMFUL_API_TOKEN", "").strip()):
        raise SystemExit("Set ARMFUL_API_TOKEN to a token with the role label or admin.")
    headers = {"Authorization": f"Bearer {token}"}
    with ExitStack() as stack:
        client = stack.enter_context(
            httpx.Client(base_url=arguments.server, headers=headers, timeout=60, trust_env=False)
        )
        devices = [
            stack.enter_context(Device(APP, f"gate-{n}", broker=arguments.broker, load=load_model))
            for n in range(1, CAMERA_COUNT + 1)
        ]
        status_counts = run_fleet(devices, client, arguments.frames)
        for device in devices:
            device.flush(timeout=60)
    print(f"Sent {status_counts.total()} labels: {dict(status_counts)}")


if __name__ == "__main__":
    main()
