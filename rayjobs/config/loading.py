"""From a file or a dict to a checked `Config`, and back."""

import os
import typing
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Annotated, Any

from pydantic import BaseModel, Field, PlainSerializer, SerializationInfo, TypeAdapter, ValidationError, create_model
from pydantic_core import ErrorDetails

from rayjobs import workloads
from rayjobs.config.document import SHORT_FORMS, Document, Key, plain, to_yaml
from rayjobs.config.schema import Config, TaskSection
from rayjobs.config.search import NOT_SEARCHED
from rayjobs.data.sources import Source
from rayjobs.errors import UserError, suggest
from rayjobs.settings import ConfigPath, Settings

ConfigLike = str | os.PathLike[str] | Mapping[str, Any] | Config
Overrides = Sequence[str] | Mapping[str, Any]
"""`KEY=VALUE` strings as on the command line, or values by dotted key."""

_PATH: TypeAdapter[str] = TypeAdapter(ConfigPath)
MAX_ERRORS = 8


def load_config(config: ConfigLike, overrides: Overrides = ()) -> Config:
    """Read and check a config. Every key of a sweep's space is tried too."""
    if isinstance(config, Config):
        document, folder = _document_of(config), config.folder
    elif isinstance(config, Mapping):
        document, folder = Document(plain(config)), os.getcwd()
    else:
        document, folder = Document.read(os.fspath(config)), os.path.dirname(os.path.abspath(config))
    loaded = validate(document, folder, overrides)
    for key, values in (loaded.search.space if loaded.search else {}).items():
        origin = document.origin(("search", "space", key))
        if key.partition(".")[0] in NOT_SEARCHED:
            raise UserError(f"{origin}: {key} cannot be searched: it is the same for all trials.")
        for value in values.values:
            with_values(loaded, {key: value}, origin)
        if values.kind.endswith("uniform"):
            with_values(loaded, {key: values.values[0] + (values.values[1] - values.values[0]) * 0.5**0.5}, origin)
    return loaded


def with_values(config: Config, values: Mapping[str, Any], origin: str = "config") -> Config:
    """A copy of `config` with some dotted keys changed."""
    document = _document_of(config)
    document.name = origin
    return validate(document, config.folder, values)


def _document_of(config: Config) -> Document:
    values = config.model_dump(mode="json")
    # Back to only what differs, so that a change to the shared settings still reaches each optimiser.
    shared = values["optimizer"]
    shared["each"] = {
        name: {key: value for key, value in own.items() if value != shared[key]} for name, own in shared["each"].items()
    }
    return Document(values)


def restore(values: dict[str, Any], folder: str, given: Any) -> Config:
    """Unpickle a config."""
    if given:
        workloads.register(given)
    return validate(Document(values), folder)


def validate(document: Document, folder: str, overrides: Overrides = ()) -> Config:
    _apply(document, overrides)
    values = document.values
    for key, value in list(values.items()):
        if value is None or str(key).startswith("x-"):  # x- keys only hold anchors
            del values[key]
        elif key in SHORT_FORMS and not isinstance(value, dict):
            values[key] = {SHORT_FORMS[key]: value}
    model: type[Config] = Config
    if (name := values.get("task", {}).get("type")) is not None:
        name = values["task"]["type"] = _task_name(name, folder)
        try:
            model = _config_class(*workloads.sections(name))
        except UserError as error:
            raise UserError(f"{document.origin(('task', 'type'))}: {error}") from None
    elif values.get("task"):  # every other key would count as unknown
        raise UserError(f"{document.origin(('task',))}: task.type is required: a workload, or FILE.py:Class.")
    root = values.get("root", ".")
    root = getattr(root, "text", root if isinstance(root, str | os.PathLike) else ".")
    context = {"folder": folder, "root": _PATH.validate_python(root, context={"folder": folder})}
    values.setdefault("root", context["root"])
    config = _validated(model, document, context)
    if conflict := config.conflict():
        raise UserError(f"{document.origin(conflict[0])}: {'.'.join(conflict[0])}: {conflict[1]}.")
    config._folder = folder
    return config


def _apply(document: Document, overrides: Overrides) -> None:
    for override in overrides:
        if isinstance(overrides, Mapping):
            document.set(override, plain(overrides[override]), document.name)
        else:
            document.override(override)
        section, _, key = override.partition("=")[0].partition(".")
        if section == "train" and key in ("steps", "epochs") and document.values["train"][key] is not None:
            document.values["train"].pop("epochs" if key == "steps" else "steps", None)


def _task_name(name: Any, folder: str) -> str:
    if isinstance(name, type):
        return workloads.register(name)
    if isinstance(name, str) and name.rpartition(":")[0].endswith(".py"):
        return _PATH.validate_python(name, context={"folder": folder})
    return str(name)


def _stored_name(name: str, info: SerializationInfo) -> str:
    file, _, class_name = name.rpartition(":")
    return f"{_PATH.dump_python(file, context=info.context)}:{class_name}" if file.endswith(".py") else name


@cache
def _config_class(settings: type[Settings], source: type[Source]) -> type[Config]:
    task = create_model(
        "Task",
        __base__=(settings, TaskSection) if settings is not Settings else TaskSection,
        type=(Annotated[str, PlainSerializer(_stored_name)], ...),
    )
    return create_model("Config", __base__=Config, task=(task, ...), sources=(dict[str, source], Field(min_length=1)))  # type: ignore[valid-type]


def _validated(model: type[Config], document: Document, context: dict[str, str]) -> Config:
    while True:
        try:
            return model.model_validate(document.values, context=context)
        except ValidationError as failure:
            errors = [(_key(document.values, error), error) for error in failure.errors()]
        # `name: 1e5` was read as a number, and the setting is text.
        spelt = [
            (key, error["input"].text)
            for key, error in errors
            if error["type"] == "string_type"
            and hasattr(error["input"], "text")
            and _holds(document.values, key, error["input"])
        ]
        for key, text in spelt:
            _at(document.values, key[:-1])[key[-1]] = text
        if not spelt:
            raise UserError(_describe(model, document, errors))


def _at(values: Any, key: Key) -> Any:
    for part in key:
        values = values[part]
    return values


def _holds(values: Any, key: Key, value: Any) -> bool:
    try:
        return _at(values, key) is value
    except (LookupError, TypeError):
        return False


def _key(values: Any, error: ErrorDetails) -> Key:
    """An error's location, without the names that pydantic gives the branches of a union."""
    key = []
    for index, part in enumerate(error["loc"]):
        if (isinstance(values, dict) and part in values) or (isinstance(values, list) and part in range(len(values))):
            key.append(part)
            values = values[part]  # type: ignore[index]
        elif error["type"] == "missing" and index == len(error["loc"]) - 1:
            key.append(part)
    return tuple(key)


def _describe(model: type[Config], document: Document, errors: list[tuple[Key, ErrorDetails]]) -> str:
    # A misspelt key also shows as a missing one, and a union complains once per branch: keep the telling error.
    unknown = [(key, error) for key, error in errors if error["type"] == "extra_forbidden"]
    lines: dict[Key, str] = {}
    for key, error in unknown or sorted(
        errors, key=lambda each: (-len(each[0]), each[1]["type"].endswith(("_type", "_parsing")))
    ):
        if any(other[: len(key)] == key for other in lines):
            continue
        dotted = ".".join(map(str, key))
        if error["type"] == "extra_forbidden":
            problem = f"unknown key '{dotted}'. {suggest(str(key[-1]), _names(model, error['loc'][:-1]))}"
        elif error["type"] == "missing":
            problem = f"{dotted} is required."
        else:
            given = "" if isinstance(error["input"], dict) else f", not {plain(error['input'])!r:.80}"
            message = error["msg"].removeprefix("Value error, ").removeprefix("Input ").rstrip(".")
            problem = f"{dotted}: {'should be a mapping' if error['type'] == 'model_type' else message}{given}."
        lines[key] = f"{document.origin(key)}: {problem}"
    return "\n".join(list(lines.values())[:MAX_ERRORS])


def _names(kind: Any, location: Key) -> set[str]:
    """The keys that are valid at a location within a type."""
    if isinstance(kind, type) and issubclass(kind, BaseModel):
        fields = {each.alias or name: each for name, each in kind.model_fields.items() if not each.exclude}
        if not location:
            return set(fields)
        if location[0] in fields:
            return _names(fields[str(location[0])].annotation, location[1:])
        return _names(kind, location[1:]) if kind.__name__.lower() == str(location[0]).lower() else set()
    if typing.get_origin(kind) in (dict, list):
        return _names(typing.get_args(kind)[-1], location[1:]) if location else set()
    return {name for each in typing.get_args(kind) for name in _names(each, location)}


def dump_config(config: Config, folder: str) -> str:
    """The whole config as YAML for a file in `folder`, with its paths relative to that."""
    return to_yaml(config.model_dump(mode="json", context={"folder": folder, "root": config.root}))


def flattened(values: Any, prefix: str = "") -> dict[str, Any]:
    """Nested mappings as values by dotted key."""
    if not isinstance(values, dict):
        return {prefix[:-1]: values}
    return {key: value for name, each in values.items() for key, value in flattened(each, f"{prefix}{name}.").items()}
