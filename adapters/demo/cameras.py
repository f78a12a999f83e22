"""The demo's devices. Each is the real client, and records predictions for cloud labels."""

import asyncio
from collections import deque
from collections.abc import Mapping
from contextlib import AsyncExitStack
from itertools import count
from pathlib import Path
from random import Random
from time import monotonic
from typing import NamedTuple

from armful.adapters.client.hosting import AsyncDevice
from armful.adapters.demo.images import CONTEXTS, Dataset
from armful.adapters.demo.models import Classifier
from armful.engine.protocol.messages import Model

APP = "cameras"
DEFAULT_ARM = "general-v1"
CAMERAS_PER_GROUP = 12
CONTEXT_WEIGHTS = {"street": (6, 3, 1), "tunnel": (2, 8, 0), "harbor": (3, 1, 6)}
"""By group, how often each of CONTEXTS occurs."""
LABEL_SHARE = 0.3
LABEL_DELAY_SECONDS = 2.0

_CORRUPT_MODEL = ("harbor-07", "night")  # gives the dashboard a fault to show


class Label(NamedTuple):
    """A label that reaches the cloud at `due_at`, in seconds of the monotonic clock."""

    due_at: float
    prediction_id: str
    digit: int


class CameraFleet:
    """Cameras that serve `photos`, by context, with `models`, by arm. Spools go in `directory`."""

    def __init__(
        self, models: Mapping[str, Classifier], photos: Mapping[str, Dataset], directory: Path
    ) -> None:
        self._models, self._photos, self._directory = models, photos, directory
        self._cameras: list[tuple[AsyncDevice, str]] = []
        self._labels: deque[Label] = deque()
        self._random, self._frame_numbers = Random(0), count()

    async def connect(self, broker_url: str, stack: AsyncExitStack) -> None:
        """Open every camera. Closing `stack` closes them all at once."""
        for group in CONTEXT_WEIGHTS:
            for number in range(1, CAMERAS_PER_GROUP + 1):
                camera = self._create_camera(f"{group}-{number:02}", group, broker_url)
                self._cameras.append((camera, group))
        cameras = [camera for camera, _ in self._cameras]
        await asyncio.gather(*(camera.__aenter__() for camera in cameras))
        stack.push_async_callback(self._close)
        await asyncio.gather(*(camera.ready() for camera in cameras))

    def serve_frame(self) -> None:
        """Make each camera read one photo. A random LABEL_SHARE of them will get a label."""
        for camera, group in self._cameras:
            [context] = self._random.choices(CONTEXTS, CONTEXT_WEIGHTS[group])
            photos = self._photos[context]
            index = self._random.randrange(len(photos.labels))
            if not (pick := camera.pick(context=context)):
                continue
            image = photos.images[index]
            predictions = {arm: model.predict(image) for arm, model in pick.models.items()}
            prediction_id = camera.record(pick, predictions, f"frame-{next(self._frame_numbers)}")
            if self._random.random() < LABEL_SHARE:
                due_at = monotonic() + LABEL_DELAY_SECONDS
                self._labels.append(Label(due_at, prediction_id, int(photos.labels[index])))

    def take_due_labels(self) -> list[dict[str, object]]:
        """Return the labels whose delay has passed, as the items of the label API."""
        items: list[dict[str, object]] = []
        while self._labels and self._labels[0].due_at <= monotonic():
            label = self._labels.popleft()
            items.append({"prediction_id": label.prediction_id, "label": label.digit})
        return items

    def _create_camera(self, device_id: str, group: str, broker_url: str) -> AsyncDevice:
        async def load_model(arm: Model) -> Classifier:
            if (device_id, arm.name) == _CORRUPT_MODEL:
                raise OSError("the model file is corrupt")
            return self._models[arm.name]

        return AsyncDevice(
            APP,
            device_id,
            broker=broker_url,
            spool=self._directory / device_id,
            load=load_model,
            arms=[DEFAULT_ARM],
            group=group,
        )

    async def _close(self) -> None:
        await asyncio.gather(*(camera.__aexit__(None, None, None) for camera, _ in self._cameras))
