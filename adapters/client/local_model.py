"""The `arm` argument of the `load` and `unload` callbacks."""

from collections.abc import Callable
from pathlib import Path
from threading import Event
from time import monotonic

from armful.adapters.client.model_cache import ModelCache
from armful.engine.protocol.messages import Model


class ModelFile:
    """The lazily fetched file of one model, for one attempt to load it."""

    def __init__(self, model: Model, cache: ModelCache) -> None:
        self.was_requested = False
        """Whether a callback has read `arm.path`."""
        self.is_fetching = False
        self.fetched_at = 0.0
        self.cancelled = Event()
        self._model, self._cache = model, cache
        self._path: Path | None = None

    def fetch(self) -> Path:
        """Return the verified file, downloading it at the first call. Blocks."""
        if self._path is None:
            self.is_fetching = True
            try:
                self._path = self._cache.fetch_model(self._model, self.cancelled)
            finally:
                self.fetched_at, self.is_fetching = monotonic(), False
        return self._path

    def create_arm(self) -> "LocalModel":
        """Return the callbacks' argument, whose `path` is this file."""
        arm = LocalModel(self._model.name, self._model.uri, self._model.sha256)
        vars(arm)["_request_path"] = self._request_path
        return arm

    def _request_path(self) -> Path:
        self.was_requested = True
        return self.fetch()


class LocalModel(Model, frozen=True, dict=True):
    """An arm with `name`, `uri`, `sha256` and `path`."""

    @property
    def path(self) -> Path:
        """A local file that was downloaded from `uri` and verified against `sha256`.

        The first access downloads it unless it is cached. Raises `ArmfulError` on failure.
        """
        request_path: Callable[[], Path] = vars(self)["_request_path"]
        return request_path()
