"""YAML and dotted overrides as plain data that remembers where each key was written."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import yaml

from rayjobs.errors import UserError
from rayjobs.settings import Typed, Written

MAX_BYTES = 1 << 20
MAX_VALUES = 100_000
MAX_DEPTH = 32

Key = tuple[str | int, ...]

_INTEGER = re.compile(r"[-+]?[0-9][0-9_]*")
_NUMBER = re.compile(r"[-+]?([0-9][0-9_]*\.?[0-9_]*|\.[0-9]+)([eE][-+]?[0-9]+)?$")
_CONSTANTS = {"": None, "~": None, "null": None, "true": True, "false": False}


class _Integer(int):
    text: str


class _Float(float):
    text: str


def _scalar(text: str) -> Any:
    """YAML 1.2's reading, in which `1e-3` is a number and `no` is text. A number keeps its spelling, in case the
    setting turns out to be text."""
    if text.lower() in _CONSTANTS:
        return _CONSTANTS[text.lower()]
    if len(text) > 100 or not _NUMBER.match(text):
        return text
    digits = text.replace("_", "")
    number = _Integer(digits) if _INTEGER.fullmatch(text) else _Float(digits)
    number.text = text
    return number


def plain(value: Any) -> Any:
    """`value` without the marks of where it came from."""
    if isinstance(value, Mapping):
        return {key: plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    for marked, kind in ((_Integer, int), (_Float, float), (str, str)):
        if isinstance(value, marked):
            return kind(value)
    return value


@dataclass
class Document:
    values: dict[str, Any]
    name: str = "config"
    origins: dict[Key, str] = field(default_factory=dict)

    @classmethod
    def read(cls, file: str, content: bytes | None = None, extended: tuple[str, ...] = ()) -> "Document":
        """A config file, laid over the one that it `extends`."""
        if content is None:
            try:
                with open(file, "rb") as stream:
                    content = stream.read(MAX_BYTES + 1)
            except OSError as error:
                raise UserError(f"cannot read the config {file}: {error.strerror}.") from None
        if len(content) > MAX_BYTES:
            raise UserError(f"{file}: a config is limited to {MAX_BYTES >> 20} MiB.")
        folder = os.path.dirname(file if "://" in file else os.path.abspath(file))
        parser = _Parser(file, folder)
        values = parser.parse(content, ())
        if not isinstance(values, dict):
            raise UserError(f"{file}: a config is a mapping with task, sources and train. `rayjobs init` writes one.")
        document = cls(values, file, parser.origins)
        if (base := values.pop("extends", None)) is not None:
            base = os.path.normpath(os.path.join(os.path.dirname(file), str(base)))
            if base in extended or len(extended) > MAX_DEPTH:
                raise UserError(f"{document.origin(('extends',))}: {base} extends itself.")
            under = cls.read(base, extended=(*extended, base))
            document = cls(_overlaid(under.values, values), file, under.origins | parser.origins)
        if "sources" in document.values and document.values.get("root") is None:
            document.values["root"] = parser.text(".")
        return document

    def override(self, assignment: str) -> None:
        """Apply a `KEY=VALUE` from the command line."""
        dotted, equals, text = assignment.partition("=")
        if not equals or not dotted:
            raise UserError(f"'{assignment}' is not an override. Write KEY=VALUE, as in optimizer.lr=1e-3.")
        parser = _Parser(f"override {dotted}", None)
        value = parser.parse(text, ()) if text.startswith(tuple("[{'\"")) else _scalar(Typed(text))
        self.set(dotted.strip(), value, parser.name)

    def set(self, dotted: str, value: Any, origin: str) -> None:
        key: list[Any] = dotted.split(".")
        if key[:2] == ["search", "space"] and len(key) > 2:
            key[2:] = [".".join(key[2:])]
        elif key == ["init_from"] and value is not None and not isinstance(value, dict):
            key.append("run")
        holder: Any = self.values
        for depth, part in enumerate(key):
            if isinstance(holder, list):
                if not part.isdecimal() or int(part) >= len(holder):
                    raise UserError(f"{origin}: {'.'.join(map(str, key[:depth]))} is a list of {len(holder)} values.")
                part = key[depth] = int(part)
            elif part not in holder:
                holder[part] = None
                self.origins[tuple(key[: depth + 1])] = origin
            if depth == len(key) - 1:
                holder[part] = value
            elif not isinstance(holder[part], dict | list):
                short = "run" if part == "init_from" else "type"
                holder[part] = {short: holder[part]} if isinstance(holder[part], str) else {}
            holder = holder[part]
        self.origins = {at: place for at, place in self.origins.items() if at[: len(key)] != tuple(key)}
        self.origins[tuple(key)] = origin

    def origin(self, key: Key) -> str:
        """Where `key` was written, or else the nearest section around it."""
        return next((self.origins[key[:end]] for end in range(len(key), 0, -1) if key[:end] in self.origins), self.name)


def _overlaid(under: Any, over: Any) -> Any:
    if (
        not isinstance(under, dict)
        or not isinstance(over, dict)
        or over.get("shape", under.get("shape")) != under.get("shape")
    ):
        return over
    return under | {key: _overlaid(under.get(key), value) for key, value in over.items()}


class _Parser:
    """Builds values from PyYAML's node graph, whose own constructor hides repeated keys and reads YAML 1.1."""

    def __init__(self, name: str, folder: str | None) -> None:
        self.name = name
        self.folder = folder
        self.origins: dict[Key, str] = {}
        self.built = 0

    def parse(self, content: bytes | str, key: Key) -> Any:
        try:
            node = yaml.compose(content, yaml.SafeLoader)
        except yaml.MarkedYAMLError as error:
            hint = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
            if isinstance(content, bytes) and "\u00a0".encode() in content:
                hint += " The file has no-break spaces; replace them with plain ones."
            problem = ", ".join(filter(None, [error.context, error.problem]))
            raise UserError(f"{self.at(error.problem_mark)}: not valid YAML: {problem}.{hint}") from None
        except yaml.reader.ReaderError as error:
            line = content[: error.position].count(b"\n") + 1 if isinstance(content, bytes) else 1
            raise UserError(f"{self.name}:{line}: {error.reason}. Save the file as UTF-8.") from None
        except RecursionError:
            raise UserError(f"{self.name}: values nest deeper than {MAX_DEPTH} levels.") from None
        return node and self.build(node, key, 0)

    def at(self, mark: yaml.Mark | None) -> str:
        return f"{self.name}:{mark.line + 1}" if mark and self.folder is not None else self.name

    def text(self, value: str) -> str:
        if self.folder is None:
            return Typed(value)
        written = Written(value)
        written.folder = self.folder
        return written

    def build(self, node: yaml.Node, key: Key, depth: int) -> Any:
        self.built += 1
        if self.built > MAX_VALUES or depth > MAX_DEPTH:
            raise UserError(f"{self.name}: a config is limited to {MAX_VALUES:,} values and {MAX_DEPTH} levels.")
        if isinstance(node, yaml.ScalarNode):
            return self.text(node.value) if node.style else _scalar(self.text(node.value))
        if isinstance(node, yaml.SequenceNode):
            return [self.build(each, (*key, index), depth + 1) for index, each in enumerate(node.value)]
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for name_node, value_node in sorted(node.value, key=lambda pair: pair[0].value != "<<"):
            name, place = name_node.value, self.at(name_node.start_mark)
            if not isinstance(name, str):
                raise UserError(f"{place}: a key must be a name.")
            if name == "<<":
                for each in value_node.value if isinstance(value_node, yaml.SequenceNode) else [value_node]:
                    if not isinstance(each, yaml.MappingNode):
                        raise UserError(f"{place}: '<<' merges a mapping, or a list of them.")
                    merged = self.build(each, key, depth + 1) | merged
            elif name in own:
                raise UserError(f"{place}: '{name}' is repeated; it is also at {self.origins[*key, name]}. Keep one.")
            else:
                self.origins[*key, name] = place
                own[name] = self.build(value_node, (*key, name), depth + 1)
        return merged | own


class _Dumper(yaml.SafeDumper):
    """Quotes text that `_scalar` would read as a number."""


_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", _NUMBER, list("-+0123456789."))


def to_yaml(values: dict[str, Any]) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, default_flow_style=None, allow_unicode=True, width=120)
