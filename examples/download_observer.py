"""An observer that starts to download a model as soon as any device is told to host it.

It fills a cache directory, such as one that a site's gateway serves to its devices. To use it, copy
this file into a plugin's package and add an entry point for it:

    [project.entry-points.armful]
    downloads = "armful_mine.download_observer"

Give each arm a `uri` and a `sha256` in the config, and set MODEL_CACHE for `armful serve`.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from urllib.request import urlopen

from armful import Committed, hookimpl

TIMEOUT_SECONDS = 60


@hookimpl
def armful_observers() -> list[Callable[[Committed], None]]:
    return [fetch_new_models]


def fetch_new_models(committed: Committed) -> None:
    # This runs on its own thread, so a slow download delays no decision. If it raises, the engine
    # logs that, and the next decision that names the model causes a retry.
    cache = Path(os.environ.get("MODEL_CACHE", "models"))
    for decision in filter(None, committed.decisions):  # an empty one retires the device
        for model in json.loads(decision).get("models", []):
            uri, sha256 = model.get("uri"), (model.get("sha256") or "").lower()
            if uri and sha256 and not (cache / sha256).exists():
                download(uri, cache / sha256)


def download(uri: str, target: Path) -> None:
    """Download `uri` to `target`, atomically, if its SHA-256 equals the name of `target`."""
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_suffix(".part")
    try:
        with urlopen(uri, timeout=TIMEOUT_SECONDS) as source, partial.open("w+b") as file:
            shutil.copyfileobj(source, file)
            file.seek(0)
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        if digest != target.name:
            raise ValueError(f"{uri} has the SHA-256 {digest}, and the config says {target.name}")
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
