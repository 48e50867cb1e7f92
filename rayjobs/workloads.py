"""Finding a task by its name: a built-in workload, a user's file or module, or a class given in Python."""

import hashlib
import importlib
import os
import sys
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from rayjobs import uploads
from rayjobs.data.sources import Source
from rayjobs.errors import UserError, suggest
from rayjobs.settings import Settings

if TYPE_CHECKING:
    from rayjobs.config.schema import Config
    from rayjobs.task import Task

PACKAGE = Path(__file__).parent
_given: dict[str, type["Task[Any, Any]"]] = {}
_files: dict[str, ModuleType] = {}


def built_in() -> list[str]:
    return sorted(path.parent.name for path in (PACKAGE / "models").glob("*/task.py"))


def register(task: type["Task[Any, Any]"]) -> str:
    """A name for a class that has no file to be loaded from, such as a notebook's."""
    name = f"{task.__module__}:{task.__qualname__}"
    _given[name] = task
    return name


def given_class(name: str) -> type["Task[Any, Any]"] | None:
    return _given.get(name)


def _import_file(file: str) -> Any:
    try:
        source = Path(file).read_bytes()
    except OSError as error:
        if uploads.is_uploaded(file) and file in _files:  # another node of this machine may be unpacking it anew
            return _files[file]
        raise UserError(
            f"cannot read the task file {file}: {error.strerror}. Its path is relative to the config."
        ) from None
    # Named by content, so it shadows no other module and an edited file is loaded again.
    name = f"rayjobs_task_{hashlib.sha256(file.encode() + source).hexdigest()[:16]}"
    if name not in sys.modules:
        if (folder := os.path.dirname(file)) not in sys.path:
            sys.path.insert(0, folder)  # as for a script, so that it can import its neighbours
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = file
        try:
            exec(compile(source, file, "exec"), module.__dict__)
        except BaseException:
            del sys.modules[name]
            raise
    _files[file] = sys.modules[name]
    return _files[file]


def task_class(name: str) -> type["Task[Any, Any]"]:
    if name in _given:
        return _given[name]
    if ":" not in name:
        return _workload_module(name, "task").TASK
    home, _, class_name = name.rpartition(":")
    try:
        module = _import_file(uploads.on_this_node(home)) if home.endswith(".py") else importlib.import_module(home)
    except ModuleNotFoundError as error:
        if error.name != home.partition(".")[0] and error.name != home:
            raise
        raise UserError(f"there is no module '{home}'. For a file, write FILE.py:{class_name}.") from None
    from rayjobs.task import Task

    tasks = {key: each for key, each in vars(module).items() if isinstance(each, type) and issubclass(each, Task)}
    if class_name not in tasks:
        raise UserError(f"{home} has no Task called '{class_name}'. {suggest(class_name, set(tasks) - {'Task'})}")
    return tasks[class_name]


def _workload_module(name: str, module: str) -> Any:
    if name not in built_in():
        raise UserError(f"there is no workload '{name}'. {suggest(name, built_in())} Your own is FILE.py:Class.")
    return importlib.import_module(f"rayjobs.models.{name}.{module}")


def sections(name: str) -> tuple[type[Settings], type[Source]]:
    """The classes of a task's settings and of its sources. A built-in workload's come without importing torch."""
    holder = task_class(name) if ":" in name else _workload_module(name, "settings")
    return holder.Settings, getattr(holder, "Source", Source)


def make_task(config: "Config", state: dict[str, Any] | None = None) -> "Task[Any, Any]":
    task = task_class(config.task.type)(config.task, config.sources)
    task.state = state or {}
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
