"""Sphinx's settings for the Python reference, which `./dev docs` makes."""

import inspect
import re
import sys
from pathlib import Path
from typing import Any

from sphinx.util import logging
from sphinx.util.inspect import stringify_signature

sys.path.insert(0, str(Path(__file__).parents[2] / "python"))

MADE_ONLY_BY_COFAB = ("Call", "Caller", "Job", "Listener", "MeshEvents", "Reader", "Region", "Session")
# What the annotation of the method that they are made from does not say.
RESULTS = {
    "cofab.sync.Mesh.events": "MeshEvents",
    "cofab.sync.MeshEvents.next": "MeshEvent | None",
    "cofab.sync.Reader.next": "memoryview | None",
}

project = "cofab"
extensions = ["sphinx.ext.autodoc"]
html_title = "cofab's API reference"
html_show_copyright = False
html_copy_source = False
add_module_names = False
default_role = "py:obj"

# Every public name is defined in Python, so the extension need not be built.
autodoc_mock_imports = ["cofab._native", "ray"]
autodoc_default_options = {
    "members": True,
    "undoc-members": True,
    "inherited-members": "BaseException,OSError",
    "exclude-members": "errno",
}

# A type in a signature must be in the reference or in Python's library. So must a capitalised name in backquotes.
nitpicky = True
nitpick_ignore_regex = [
    ("py:obj", r"(?!(cofab\.(sync\.)?)?[A-Z][a-z]).*|Tensor\.numpy|.*\(.*"),
    ("py:class", r"[a-z]+|Any|Self|T|Executor|SupportsIndex|(Async)?Itera(ble|tor)|Callable|Mapping|Sequence"),
    ("py:class", r"\w+Error|Exception"),
]


def signature_as_written(app: Any, what: str, name: str, member: Any, *_: object) -> tuple[str, str] | None:
    """A blocking method is made from an asyncio one, and left to itself Sphinx would give that one's classes.

    As they are written, the names mean the classes of the module that is being shown.
    """
    if what not in ("class", "method", "function"):
        return None
    if name.rpartition(".")[2] in MADE_ONLY_BY_COFAB:
        return "", ""
    signature = inspect.signature(member)
    signature = signature.replace(parameters=[each for each in signature.parameters.values() if each.name != "self"])
    text = stringify_signature(signature, unqualified_typehints=True)
    text = re.sub(r"~[\w.]+\.|\b(cofab|_[a-z]+|concurrent\.futures)\.", "", text)
    parameters, _arrow, result = text.partition(" -> ")
    return parameters, "" if what == "class" else RESULTS.get(name, result)


def require_docstring(app: Any, what: str, name: str, member: Any, options: object, lines: list[str]) -> None:
    if not any(lines) or what in ("class", "exception") and not member.__doc__:
        logging.getLogger(__name__).warning("%s has no docstring", name)


def name_bases(app: Any, what: str, name: str, member: Any, options: object, lines: list[str]) -> None:
    if what == "exception":
        lines += ["", "Bases: " + ", ".join(f":class:`{base.__name__}`" for base in member.__bases__)]


def described_by_its_class(app: Any, what: str, name: str, member: Any, *_: object) -> bool | None:
    """A plain attribute has no docstring, so its class's tells of it."""
    owner = getattr(sys.modules[app.env.temp_data["autodoc:module"]], app.env.temp_data.get("autodoc:class", ""), None)
    plain = not callable(member) and (not hasattr(member, "__get__") or member.__doc__ == name)
    return True if owner and plain and any(f"`{name}`" in (each.__doc__ or "") for each in owner.__mro__) else None


def setup(app: Any) -> None:
    app.connect("autodoc-process-signature", signature_as_written)
    app.connect("autodoc-process-docstring", require_docstring)
    app.connect("autodoc-process-docstring", name_bases)
    app.connect("autodoc-skip-member", described_by_its_class)
