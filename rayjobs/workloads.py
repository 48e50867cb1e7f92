"""Finding a task by its name: a built-in workload, a user's file or module, or a class given in Python."""

import hashlib
import importlib
import os
import sys
import traceback
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeVar

from rayjobs import uploads
from rayjobs.data.sources import Source
from rayjobs.errors import UserError, suggest
from rayjobs.settings import Settings

if TYPE_CHECKING:
    from rayjobs.config.schema import Config
    from rayjobs.task import Task

T = TypeVar("T")

PACKAGE = Path(__file__).parent
_given: dict[str, type["Task[Any, Any]"]] = {}


def built_in() -> list[str]:
    return sorted(path.parent.name for path in (PACKAGE / "models").glob("*/task.py"))


def register(task: type["Task[Any, Any]"]) -> str:
    """A name for a class that has no file to be loaded from, such as a notebook's."""
    from rayjobs.task import Task

    if not issubclass(task, Task):
        raise UserError(f"task: {task.__name__} is not a task. Subclass rayjobs.Supervised or rayjobs.Task.")
    name = f"{task.__module__}:{task.__qualname__}"
    _given[name] = task
    return name


def given_class(name: str) -> type["Task[Any, Any]"] | None:
    return _given.get(name)


def _import_file(file: str) -> Any:
    try:
        source = Path(file).read_bytes()
    except OSError as error:
        raise UserError(f"cannot read the file {file}: {error.strerror}. Its path is relative to the config.") from None
    # Named by content, so it shadows no other module and an edited file is loaded again.
    name = f"rayjobs_task_{hashlib.sha256(file.encode() + source).hexdigest()[:16]}"
    if name not in sys.modules:
        if (folder := os.path.dirname(file)) not in sys.path:
            sys.path.insert(0, folder)  # as for a script, so that it can import its neighbours
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = file
        try:
            exec(compile(source, file, "exec"), module.__dict__)
        except BaseException as error:
            del sys.modules[name]
            if isinstance(error, Exception):
                raise UserError(_import_fault(file, error)) from error
            raise
    return sys.modules[name]


def _import_fault(file: str, error: Exception) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if frame.filename.startswith(os.path.dirname(file) + os.sep)]
    own = [frame for frame in own if not frame.filename.startswith((str(PACKAGE) + os.sep, sys.prefix + "/lib"))]
    place, line, problem = file, None, str(error).strip().partition("\n")[0]
    if isinstance(error, SyntaxError) and error.filename:
        place, line, problem = error.filename, error.lineno, error.msg
    elif own:
        place, line = own[-1].filename, own[-1].lineno
    remedy = "Mend that line."
    if isinstance(error, ModuleNotFoundError):
        remedy = "Install it on every node, or put it beside that file."
    elif isinstance(error, NameError):
        remedy = "Import or define it first."
    return f"{place}:{line or 1}: {type(error).__name__}: {problem.rstrip('.')}. {remedy}"


def named_class(name: str, base: type[T]) -> type[T]:
    """The subclass of `base` that `FILE.py:Class` or `module:Class` names. This runs that file."""
    home, _, class_name = name.rpartition(":")
    if not home.endswith(".py") and not all(map(str.isidentifier, home.split("."))):
        raise UserError(f"'{name}' names no class. Write FILE.py:Class or module:Class.")
    from rayjobs import seeding

    try:
        with seeding.aside(0):  # a network or a random split that it makes must be the same in every process
            module = _import_file(uploads.on_this_node(home)) if home.endswith(".py") else importlib.import_module(home)
    except ModuleNotFoundError as error:
        if error.name != home.partition(".")[0] and error.name != home:
            raise
        raise UserError(f"there is no module '{home}'. For a file, write FILE.py:{class_name}.") from None
    found = {key: each for key, each in vars(module).items() if isinstance(each, type) and issubclass(each, base)}
    if class_name in found:
        return found[class_name]
    if hasattr(module, class_name):
        raise UserError(f"{class_name} in {home} is not a {base.__name__}. Subclass rayjobs.{base.__name__}.")
    if home == "__main__":
        raise UserError(
            f"{class_name} was defined in a notebook or a script. Define it here first, "
            f"or put it in a file and add task.type=FILE.py:{class_name}"
        )
    own = [key for key, each in found.items() if not each.__module__.startswith("rayjobs.")]
    raise UserError(f"{home} has no {base.__name__} called '{class_name}'. {suggest(class_name, own)}")


def task_class(name: str) -> type["Task[Any, Any]"]:
    if name in _given:
        return _given[name]
    if ":" not in name:
        return _workload_module(name, "task").TASK
    from rayjobs.task import Task

    return named_class(name, Task)


def _workload_module(name: str, module: str) -> Any:
    if name.endswith(".py"):
        raise UserError(f"name the class in that file too: {name}:Class.")
    if name not in built_in():
        raise UserError(f"there is no workload '{name}'. {suggest(name, built_in())} Your own is FILE.py:Class.")
    return importlib.import_module(f"rayjobs.models.{name}.{module}")


def sections(name: str) -> tuple[type[Settings], type[Source]]:
    """The classes of a task's settings and of its sources. A built-in workload's come without importing torch."""
    holder = task_class(name) if ":" in name else _workload_module(name, "settings")
    found = holder.Settings, getattr(holder, "Source", Source)
    for section, base in zip(found, (Settings, Source), strict=True):
        if not issubclass(section, base):
            raise UserError(f"{section.__qualname__} must subclass rayjobs.{base.__name__}.")
    return found


def make_task(config: "Config", state: dict[str, Any] | None = None) -> "Task[Any, Any]":
    task = task_class(config.task.type)(config.task, config.sources)
    task.state = state or {}
    if isinstance(task.knobs, str):
        raise UserError(f'{type(task).__name__}.knobs is a tuple. Add a comma: ("{task.knobs}",)')
    if unknown := [knob for knob in config.curriculum if knob not in task.knobs]:
        raise UserError(f"curriculum.{unknown[0]}: the task has no such knob. {suggest(unknown[0], task.knobs)}")
    return task


def code_digest(name: str) -> str:
    """Changes with any code that may shape a task's prepared records. It is read once, as the code itself is."""
    task: Any = task_class(name)
    return _digest(task)


@cache
def _digest(task: Any) -> str:
    files = {*(PACKAGE / "data").rglob("*.py"), PACKAGE / "task.py", PACKAGE / "preparation.py"}
    digest = hashlib.sha256()
    for ancestor in task.__mro__:
        home = getattr(sys.modules.get(ancestor.__module__), "__file__", None)
        if ancestor.__module__.startswith("rayjobs.models.") and home:
            files.update(Path(home).parent.glob("*.py"))
        elif ancestor.__module__.partition(".")[0] not in ("rayjobs", "typing", "builtins", "abc"):
            if home and task not in _given.values():
                files.update(_imported_from(os.path.dirname(home)))
            else:
                digest.update(os.urandom(16))  # its source cannot be read, so nothing prepared before is trusted
    for file in sorted(files):
        digest.update(file.read_bytes())
    return digest.hexdigest()


def _imported_from(folder: str) -> set[Path]:
    files = {str(vars(module).get("__file__")) for module in list(sys.modules.values()) if hasattr(module, "__dict__")}
    inside = {file for file in files if file.startswith(folder + os.sep) and "site-packages" not in file[len(folder) :]}
    return {Path(file) for file in inside if not file.startswith(str(PACKAGE) + os.sep) and os.path.isfile(file)}


def write_starter(name: str, folder: Path) -> None:
    """Copy a workload's starter project into a folder, and generate its data."""
    starter = _workload_module(name, "starter")
    if folder.exists() and (not folder.is_dir() or any(not each.name.startswith(".") for each in folder.iterdir())):
        raise UserError(f"{folder} is not an empty folder. Name a new one.")
    folder.mkdir(parents=True, exist_ok=True)
    for config in Path(starter.__file__).parent.glob("*.yaml"):
        (folder / config.name).write_bytes(config.read_bytes())
    starter.write_data(folder)
