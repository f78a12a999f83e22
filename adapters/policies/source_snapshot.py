"""Snapshots of validated plugin source, so that a restarted worker never loads an edited file."""

import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import CodeType
from typing import NamedTuple


class ModuleSource(NamedTuple):
    path: str
    content: bytes


SourceSnapshot = Mapping[str, ModuleSource]
"""Source files by module name."""

_snapshot: dict[str, ModuleSource] = {}
_policy_files: dict[str, ModuleSource] = {}


def install_snapshot(snapshot: SourceSnapshot) -> None:
    """Make this process load the modules in `snapshot` from it, and not from disk."""
    _snapshot.update(snapshot)
    sys.meta_path.insert(0, _SnapshotFinder())


def is_in_snapshot(module_name: str) -> bool:
    """Return whether the installed snapshot has the source of `module_name`."""
    return module_name in _snapshot


def read_policy_source(module_name: str, path: Path) -> bytes:
    """Return a policy file's content from the snapshot, or else from `path`, and record it."""
    source = _snapshot.get(module_name) or ModuleSource(str(path), path.read_bytes())
    _policy_files[module_name] = source
    return source.content


def take_snapshot(module_names: Sequence[str]) -> SourceSnapshot:
    """Return the source of the loaded modules that belong to the plugins in `module_names`.

    That is each one's top-level package or, for a policy file, the modules that it imports from
    its own directory.
    """
    packages = {name.partition(".")[0] for name in module_names} - {"armful"}
    directories = [Path(source.path).parent for source in _policy_files.values()]
    snapshot = dict(_policy_files)
    for name, module in list(sys.modules.items()):
        loader = getattr(module, "__dict__", {}).get("__loader__")
        package = name.partition(".")[0]
        if not isinstance(loader, SourceFileLoader) or package in ("armful", "__main__"):
            continue
        path = Path(loader.path)
        if package in packages or any(
            path == directory / f"{name}.py" or path.is_relative_to(directory / package)
            for directory in directories
        ):
            snapshot[name] = ModuleSource(loader.path, path.read_bytes())
    return snapshot


class _SnapshotLoader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        return compile(_snapshot[fullname].content, self.path, "exec", dont_inherit=True)


class _SnapshotFinder:
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if source := _snapshot.get(name):
            loader = _SnapshotLoader(name, source.path)
            return spec_from_file_location(name, source.path, loader=loader)
        return None
