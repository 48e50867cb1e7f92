"""The base of every config section, and the types of settings that name a file or a time."""

import os
import re
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    PlainSerializer,
    SerializationInfo,
    ValidationInfo,
)


class Settings(BaseModel):
    """A config section: typed fields with defaults. Unknown keys are refused."""

    model_config = ConfigDict(
        extra="forbid",
        validate_default=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        defer_build=True,
        protected_namespaces=(),
    )


class Typed(str):
    """Text typed on the command line, where a path is relative to the current folder."""


class Written(str):
    """Text from a config file, which remembers that file's folder."""

    folder: str


def is_uri(path: str) -> bool:
    return "://" in path


def _anchored(base_key: str, *, if_exists: bool = False) -> BeforeValidator:
    def anchor(value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if not isinstance(value, str) or is_uri(value) or not info.context:
            return value
        base = info.context[base_key]
        if isinstance(value, Typed):
            base = os.getcwd()
        elif isinstance(value, Written) and base_key == "folder":
            base = value.folder
        path = os.path.join(base, os.path.expanduser(value))
        path = path if is_uri(path) else os.path.normpath(path)
        return value if if_exists and not os.path.exists(path) else path

    return BeforeValidator(anchor)


def _relative(base_key: str) -> PlainSerializer:
    def shorten(path: str, info: SerializationInfo) -> str:
        context = info.context or {}
        if context.get("hide_paths") and (is_uri(path) or os.path.isabs(path)):
            return "(a path)"
        base = context.get(base_key)
        if base and is_uri(base):
            return path.removeprefix(base.rstrip("/") + "/")
        return os.path.relpath(path, base) if base and os.path.isabs(path) else path

    return PlainSerializer(shorten)


ConfigPath = Annotated[str, _anchored("folder"), _relative("folder")]
"""A path or URI, written relative to the config file and held absolute."""

DataPath = Annotated[str, _anchored("root"), _relative("root")]
"""A path, glob or URI, written relative to the config's `root` and held absolute."""

NameOrPath = Annotated[str, _anchored("folder", if_exists=True), _relative("folder")]
"""A `ConfigPath` where that exists, and otherwise a name, such as a Hugging Face model's."""


def seconds_of(duration: str) -> float:
    if not (match := re.fullmatch(r"([0-9]+\.?[0-9]*) ?([smh])", duration)):
        raise ValueError("should be a time such as 30s, 10m or 2h")
    return float(match[1]) * {"s": 1, "m": 60, "h": 3600}[match[2]]


def _duration(text: str) -> str:
    seconds_of(text)
    return text


Duration = Annotated[str, AfterValidator(_duration)]
