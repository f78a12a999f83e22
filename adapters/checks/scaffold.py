"""Writing a new plugin's package from the templates in `data`."""

import keyword
import re
import shutil
import sys
from importlib.metadata import distributions
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from string import Template

from armful.adapters.policies.lookup import list_installed
from armful.engine.protocol.errors import ArmfulError

# Narrower than a policy's name, since this must name a package and a class too.
_NAME_PATTERN = re.compile(r"[A-Za-z][A-Za-z0-9]*([-_][A-Za-z0-9]+)*")
_MAX_NAME_LENGTH = 64


def write_plugin(name: str, parent: Path, *, staged: bool) -> Path:
    """Write the package into a new directory `parent / name`, and return the policy's path."""
    _validate_name(name, parent)
    words = re.split("[-_]", name)
    # With the prefix, no name can shadow a module, be a keyword or replace an installed package.
    module = "_".join(["armful", *words]).lower()
    package = module.replace("_", "-")
    _check_name_available(name, package, module)
    kind, policy_file = "staged" if staged else "hosting", f"src/{module}/policy.py"
    templates = {
        "pyproject.toml": "pyproject.toml",
        "README.md": "README.md",
        ".gitignore": "gitignore",
        f"src/{module}/__init__.py": "init.py",
        policy_file: f"{kind}_policy.py",
        f"tests/test_{module}.py": "test.py",
    }
    data = files(__package__) / "data"
    texts = {
        target: (data / f"{template}.template").read_text("utf-8")
        for target, template in templates.items()
    }
    class_name = _derive_class_name(words, " ".join(texts.values()))
    values = {"name": name, "package": package, "module": module, "Class": class_name}
    directory = parent / name
    directory.mkdir()
    try:
        for target, text in texts.items():
            (directory / target).parent.mkdir(parents=True, exist_ok=True)
            (directory / target).write_text(Template(text).substitute(values), "utf-8")
    except BaseException:
        shutil.rmtree(directory)  # otherwise a retry would be rejected
        raise
    return directory / policy_file


def _validate_name(name: str, parent: Path) -> None:
    if not _NAME_PATTERN.fullmatch(name) or len(name) > _MAX_NAME_LENGTH:
        raise ArmfulError(
            f"{name!r} cannot name a plugin. Use up to {_MAX_NAME_LENGTH} letters and digits, a "
            "letter first and - between words, as in my-policy. It is written to ./NAME."
        )
    if (parent / name).exists() or (parent / name).is_symlink():
        raise ArmfulError(f"./{name} exists already. Choose another name, or move it away.")
    # Python looks in the current directory first, and would import ./armful as the package.
    if name == "armful":
        raise ArmfulError(
            "A directory called armful could shadow Armful itself. Choose another name."
        )


def _check_name_available(name: str, package: str, module: str) -> None:
    if existing := list_installed("policy").get(name):
        raise ArmfulError(
            f"{existing[0].package} has a policy called {name!r} already. Choose another name, "
            f"such as my-{name}."
        )
    if module in sys.modules or find_spec(module) or any(distributions(name=package)):
        raise ArmfulError(f"{package} is installed already. Choose another name, or uninstall it.")


def _derive_class_name(words: list[str], code: str) -> str:
    name = "".join(word[0].upper() + word[1:] for word in words)
    is_reserved = keyword.iskeyword(name) or re.search(rf"import .*\b{name}\b", code)
    return f"My{name}" if is_reserved else name
