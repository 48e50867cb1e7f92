"""Which of a program's names can be replaced without changing what it does, and by what."""

import ast
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import count
from typing import Any

from rayjobs.models.chaincoder.grammar import BUILTINS

POOLS = ("Class", "func", "var_in", "var")

VARIABLE_FIELDS = {
    **dict.fromkeys(("FunctionDef", "AsyncFunctionDef", "ClassDef", "ExceptHandler", "MatchAs", "MatchStar"), "name"),
    **dict.fromkeys(("TypeVar", "ParamSpec", "TypeVarTuple"), "name"),
    "MatchMapping": "rest",
    "arg": "arg",
    "Name": "id",
    "Global": "names",
    "Nonlocal": "names",
}
"""Where a node names a variable. Other identifiers (attributes, keywords, modules) may belong to a library."""

_POOL_OF = {"ClassDef": "Class", "FunctionDef": "func", "AsyncFunctionDef": "func", "arg": "var_in"}
_REFLECTIVE = {"eval", "exec", "locals", "globals", "vars"}

Nodes = Mapping[str, list[Any]]
"""A tree's nodes by the name of their type. A type that the tree lacks gives an empty list."""


def _bound(kind: str, nodes: Iterable[Any]) -> Iterator[str]:
    if kind == "Name":
        return (node.id for node in nodes if type(node.ctx) is not ast.Load)
    if kind in VARIABLE_FIELDS and kind not in ("Global", "Nonlocal"):
        return filter(None, (getattr(node, VARIABLE_FIELDS[kind]) for node in nodes))
    return iter(())


def _members(classes: list[ast.ClassDef]) -> Iterator[str]:
    """The names that class bodies bind, which are read as attributes."""
    waiting: list[ast.AST] = [statement for node in classes for statement in node.body]
    while waiting:
        node = waiting.pop()
        yield from _bound(type(node).__name__, [node])
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.Lambda):
            waiting += ast.iter_child_nodes(node)


def _kept(nodes: Nodes, pools: Mapping[str, str], used: Iterable[str]) -> set[str]:
    """The bound names that something outside the renaming may also refer to."""
    kept = {name for name in pools if name in BUILTINS or name.startswith("__")}
    imported = {alias.asname or alias.name.partition(".")[0] for alias in nodes["alias"]}
    keywords = {keyword.arg for keyword in nodes["keyword"]}
    kept |= imported | set(_members(nodes["ClassDef"])) | (keywords & {node.arg for node in nodes["arg"]})
    if "*" in imported:  # `gcd = gcd(a, b)` reads the library's name before it binds its own
        kept |= {name for name, pool in pools.items() if pool == "var" and len(name) > 1}
    if None in keywords or not _REFLECTIVE.isdisjoint(used):  # `f(**{"a": 1})`, `eval("a + b")`
        texts = [node.value for node in nodes["Constant"] if isinstance(node.value, str)]
        kept.update(re.findall(r"\w+", " ".join(texts)))
    return kept


def renaming(nodes: Nodes, variables: Iterable[str]) -> dict[str, str]:
    """The new name of each of the program's own variables, numbered in the order of `variables`."""
    pools = {name: "var" for kind in VARIABLE_FIELDS for name in _bound(kind, nodes[kind])}
    for kind in reversed(_POOL_OF):
        pools.update(dict.fromkeys(_bound(kind, nodes[kind]), _POOL_OF[kind]))
    used = dict.fromkeys(variables)
    kept = _kept(nodes, pools, used)
    taken = kept | (used.keys() - pools.keys())
    numbers = {pool: count() for pool in POOLS}
    renamed = {}
    for name in used:
        if name not in taken:
            pool = pools[name]
            renamed[name] = next(new for number in numbers[pool] if (new := f"{pool}_{number}") not in taken)
    return renamed
