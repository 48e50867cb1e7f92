"""YAML and dotted overrides as plain data that remembers where each key was written."""

import math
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
MAX_CHARACTERS = 16 << 20
MAX_EXTENDS = 32

SHORT_FORMS = {"task": "type", "optimizer": "type", "schedule": "type", "init_from": "run"}
"""`task: lm` stands for `task: {type: lm}`."""

Key = tuple[str | int, ...]

_INTEGER = re.compile(r"[-+]?[0-9][0-9_]*")
_NUMBER = re.compile(r"[-+]?([0-9][0-9_]*\.?[0-9_]*|\.[0-9]+)([eE][-+]?[0-9]+)?$")
_TAGS = re.compile(r"tag:yaml\.org,2002:(str|seq|map|int|float|bool|null)")
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False, ".inf": math.inf, "-.inf": -math.inf}
_CONSTANTS = {spelt: value for word, value in _WORDS.items() for spelt in (word, word.title(), word.upper())}


class _Integer(int):
    text: str


class _Float(float):
    text: str


def _scalar(text: str) -> Any:
    """YAML 1.2's reading, in which `1e-3` is a number and `no` is text. A number keeps its spelling, in case the
    setting turns out to be text."""
    if text in _CONSTANTS:
        return _CONSTANTS[text]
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
            place = document.origin(("extends",))
            if not isinstance(base, str) or not base.isprintable():
                raise UserError(f"{place}: extends takes the name of one file.")
            base = os.path.normpath(os.path.join(os.path.dirname(file), os.path.expanduser(base)))
            if base in extended:
                raise UserError(f"{place}: {base} extends itself.")
            if len(extended) == MAX_EXTENDS:
                raise UserError(f"{place}: a chain of extends is limited to {MAX_EXTENDS} files. Merge some.")
            if not os.path.isfile(base):
                raise UserError(f"{place}: there is no file {base}. The path is relative to the file that extends it.")
            under = cls.read(base, extended=(*extended, base))
            for section, short in SHORT_FORMS.items():
                if isinstance(under.values.get(section), str):
                    under.values[section] = {short: under.values[section]}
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
        if len(key) > MAX_DEPTH:
            raise UserError(f"{origin:.80}: a config is limited to {MAX_DEPTH} levels.")
        if key[:2] == ["search", "space"] and len(key) > 2:
            key[2:] = [".".join(key[2:])]
        elif key == ["init_from"] and value is not None and not isinstance(value, dict):
            key.append("run")
        holder: Any = self.values
        for depth, part in enumerate(key):
            if isinstance(holder, list):
                if part not in map(str, range(len(holder))):
                    raise UserError(f"{origin}: {'.'.join(map(str, key[:depth]))} is a list of {len(holder)} values.")
                part = key[depth] = int(part)
            elif part not in holder:
                holder[part] = None
                self.origins[tuple(key[: depth + 1])] = origin
            if depth == len(key) - 1:
                holder[part] = value
            elif not isinstance(holder[part], dict | list):
                holder[part] = {SHORT_FORMS.get(part, "type"): holder[part]} if isinstance(holder[part], str) else {}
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
        self.built = self.characters = 0

    def parse(self, content: bytes | str, key: Key) -> Any:
        try:
            node = yaml.compose(content, yaml.BaseLoader)
        except yaml.MarkedYAMLError as error:
            hint = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
            if isinstance(content, bytes) and "\u00a0".encode() in content:
                hint += " The file has no-break spaces; replace them with plain ones."
            if "escape" in str(error.problem):
                hint += " Put a path with backslashes in single quotes."
            problem = ", ".join(filter(None, [error.context, error.problem]))
            raise UserError(f"{self.at(error.problem_mark)}: not valid YAML: {problem}.{hint}") from None
        except yaml.reader.ReaderError as error:
            line = content[: error.position].count(b"\n") + 1 if isinstance(content, bytes) else 1
            raise UserError(f"{self.name}:{line}: {error.reason}. Save the file as UTF-8.") from None
        except RecursionError:
            raise self.too_large() from None
        except (ValueError, OverflowError):
            raise UserError(f"{self.name}: not valid YAML: a \\U escape or a %YAML version is out of range.") from None
        return node and self.build(node, key, 0)

    def at(self, mark: yaml.Mark | None) -> str:
        return f"{self.name}:{mark.line + 1}" if mark and self.folder is not None else self.name

    def too_large(self) -> UserError:
        return UserError(
            f"{self.name}: a config is limited to {MAX_DEPTH} levels, {MAX_VALUES:,} values and "
            f"{MAX_CHARACTERS >> 20} MiB of text, counting each use of an alias."
        )

    def spelling(self, node: yaml.Node) -> str:
        self.characters += len(node.value)
        try:
            # JSON, which is YAML too, escapes an emoji as two halves.
            return str(node.value.encode("utf-16", "surrogatepass").decode("utf-16"))
        except UnicodeError:
            raise UserError(f"{self.at(node.start_mark)}: a \\u escape is half of a character.") from None

    def text(self, value: str) -> str:
        if self.folder is None:
            return Typed(value)
        written = Written(value)
        written.folder = self.folder
        return written

    def build(self, node: yaml.Node, key: Key, depth: int) -> Any:
        self.built += 1
        if self.built > MAX_VALUES or self.characters > MAX_CHARACTERS or depth > MAX_DEPTH:
            raise self.too_large()
        if not _TAGS.fullmatch(node.tag):
            raise UserError(f"{self.at(node.start_mark)}: the tag {node.tag} means nothing here. Write the value.")
        if isinstance(node, yaml.ScalarNode):
            text = self.text(self.spelling(node))
            return text if node.style else _scalar(text)
        if isinstance(node, yaml.SequenceNode):
            return [self.build(each, (*key, index), depth + 1) for index, each in enumerate(node.value)]
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for name_node, value_node in sorted(node.value, key=lambda pair: pair[0].value != "<<"):
            place = self.at(name_node.start_mark)
            if not isinstance(name_node, yaml.ScalarNode):
                raise UserError(f"{place}: a key must be a name.")
            name = self.spelling(name_node)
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
