"""A program as (frame, accessory) pairs of text, and back. This needs only the standard library.

An accessory is written as in Python source (`print`, `1`, `1.0`, `True`, `'a'`, `Add()`), in ASCII. So equal values of
different types differ, and the pieces of a split leaf only have to be joined: `2` `5` `0`, or `'h'` `'i'`.
"""

import ast
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from copy import copy
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

from rayjobs.models.chaincoder.grammar import ATOM, CONTEXTS, FIELDLESS, FIELDS, LATE_FIELDS
from rayjobs.models.chaincoder.names import VARIABLE_FIELDS, renaming

HOLD = ""
"""The frame of each further piece of a leaf, and the accessory of each piece of a frame but its last."""
END = "<end>"
"""The accessory of the last frame."""
LARGEST_WHOLE = 200

_LEAF_TEXT = {getattr(ast, name): f"{name}()" for name in FIELDLESS}
_LEAF_NODES = {text: kind for kind, text in _LEAF_TEXT.items()}
_AFTER_NAME = {getattr(ast, name): f",ctx={name}())" for name in CONTEXTS}
_LOOPS = (ast.For, ast.AsyncFor, ast.While)
_STATEMENT, _ENTER_LOOP, _LEAVE_LOOP = range(3)


class NotAProgram(ValueError):
    """Text or tokens that do not make a Python program."""


@dataclass
class Pairs:
    frames: list[str]
    """S3."""
    accessories: list[str]
    """S4, as long as S3."""
    outline: list[str]
    """S1: the frame in which each outermost statement begins."""
    hint: list[str]
    """S2: the accessories inside loops."""


def parse(source: str | bytes) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise NotAProgram(str(error)) from None


def constant_pieces(value: Any) -> list[str]:
    """A constant's accessories: strings by character, large integers by digit, and the rest whole."""
    kind = type(value)
    if kind is int:
        if value <= LARGEST_WHOLE:
            return [str(value)]
        return list(str(value) if value.bit_length() < 14_000 else hex(value))  # `str` refuses 4,300 digits
    if kind is str or kind is bytes:
        return [ascii(value[at : at + 1]) for at in range(len(value) or 1)]
    return ["..." if value is ... else repr(value).replace("inf", "1e999")]


def _identifier(name: str) -> str:
    return name if name.isascii() else name.encode("unicode_escape").decode()


def _joined_parts(node: ast.expr) -> list[ast.expr]:
    """An f-string's parts with its text merged. Python versions differ in where they cut that text."""
    parts: list[Any] = []
    part: Any
    for part in node.values if isinstance(node, ast.JoinedStr) else [node]:
        if isinstance(part, ast.FormattedValue):
            spec = part.format_spec and ast.JoinedStr(_joined_parts(part.format_spec))
            parts.append(ast.FormattedValue(part.value, part.conversion, spec))
        elif parts and isinstance(parts[-1], ast.Constant):
            parts[-1].value += part.value
        elif part.value:
            parts.append(ast.Constant(part.value))
    return parts


@cache
def _plan(name: str) -> list[tuple[str, str, bool]]:
    """A node's fields, last first: the name, the text before it, and whether it names a variable."""
    if name not in FIELDS:
        raise NotAProgram(f"{name} is newer than Python 3.13")
    return [
        (field, f",{field}=" if index else f"{name}({field}=", VARIABLE_FIELDS.get(name) == field)
        for index, field in enumerate(FIELDS[name])
    ][::-1]


def _push_fields(node: Any, stack: list[Any]) -> None:
    """Put a node's parts on the stack, last first. Text is a `str`, and an identifier is (name, is a variable)."""
    push = stack.append
    push(")")
    for field, before, variable in _plan(type(node).__name__):
        value = getattr(node, field, None)
        kind = type(value)
        if not value and field in LATE_FIELDS:
            continue
        if kind is list and value:
            between = "]"
            for item in reversed(value):
                push(between)
                push((item, variable) if type(item) is str else item or "None")
                between = ","
            push(before + "[")
        elif kind is str:
            stack += (value, variable), before
        elif field == "ctx":
            push(f"{before}{kind.__name__}()")
        elif value is None or kind is list or kind is int:
            push(f"{before}{value}")
        else:
            stack += value, before


def to_pairs(tree: ast.Module, *, rename: bool = True) -> Pairs:
    """Write the tree depth-first and cut it at each leaf. There is no recursion, so no limit on depth."""
    frames: list[str] = []
    leaves: list[str] = []
    nodes: dict[str, list[Any]] = defaultdict(list)
    variables: dict[int, str] = {}
    starts: list[int] = []
    loops: list[int] = []  # where each outermost loop starts and stops, in turn
    depth = 0
    text = "Module(body=["
    stack: list[Any] = ["],type_ignores=[])"]
    for index, statement in enumerate(reversed(tree.body)):
        stack += "," if index else "", statement, _STATEMENT
    while stack:
        item = stack.pop()
        kind = type(item)
        if kind is str:
            text += item
        elif kind is ast.Name:
            nodes["Name"].append(item)
            variables[len(leaves)] = item.id
            frames.append(text + "Name(id=")
            leaves.append(item.id)
            text = _AFTER_NAME[type(item.ctx)]
        elif kind is ast.Constant or kind is ast.MatchSingleton:
            nodes[kind.__name__].append(item)
            pieces = constant_pieces(item.value)
            frames += [f"{text}{kind.__name__}(value=", *[HOLD] * (len(pieces) - 1)]
            leaves += pieces
            text = f",kind={item.kind!r})" if kind is ast.Constant else ")"
        elif kind is tuple or kind in _LEAF_TEXT:
            if kind is tuple and item[1]:
                variables[len(leaves)] = item[0]
            frames.append(text)
            leaves.append(_identifier(item[0]) if kind is tuple else _LEAF_TEXT[kind])
            text = ""
        elif kind is int:
            if item == _STATEMENT:
                starts.append(len(frames))
                continue
            depth += 1 if item == _ENTER_LOOP else -1
            if depth == (item == _ENTER_LOOP):
                loops.append(len(leaves))
        elif kind in _LOOPS:
            stack.append(_LEAVE_LOOP)
            _push_fields(item, stack)
            stack.append(_ENTER_LOOP)
        else:
            if kind is ast.Expr and type(item.value) is ast.Constant and type(item.value.value) is str:
                item = ast.Expr(ast.Constant(""))
            elif kind is ast.JoinedStr:
                item = ast.JoinedStr(_joined_parts(item))
            nodes[kind.__name__].append(item)
            _push_fields(item, stack)
    frames.append(text)
    leaves.append(END)
    renamed = renaming(nodes, variables.values()) if rename else {}
    for at, name in variables.items():
        leaves[at] = renamed.get(name) or _identifier(name)
    hint = [leaf for start, stop in zip(loops[::2], loops[1::2], strict=True) for leaf in leaves[start:stop]]
    return Pairs(frames, leaves, [frames[start] for start in starts], hint)


def _whole(frames: Iterable[str], accessories: Iterable[str]) -> Iterator[tuple[str, str]]:
    """The pairs with every split frame and split leaf joined again."""
    text = leaf = ""
    for frame, accessory in zip(frames, accessories, strict=True):
        if frame and leaf:
            yield text, leaf
            text = leaf = ""
        text += frame
        leaf += accessory
    yield text, leaf


@lru_cache(maxsize=1 << 14)
def _atoms(frame: str) -> list[tuple[Any, ...]]:
    return [(match[0], *match.groups()) for match in re.finditer(rf"-?\d+|{ATOM.pattern}", frame)]


def _leaf(text: str, parent: str) -> Any:
    if parent in ("Constant", "MatchSingleton"):
        body: Any = parse(text).body
        if len(body) != 1 or type(body[0].value) is not ast.Constant:
            raise NotAProgram(f"{text} is not a constant")
        return body[0].value.value
    if text in _LEAF_NODES:
        return _LEAF_NODES[text]()
    name = re.sub(r"\\[xuU][0-9a-f]+", lambda escape: escape[0].encode().decode("unicode_escape"), text)
    dotted = name.split(".") if parent in ("alias", "ImportFrom") else [name]
    if not all(map(str.isidentifier, dotted)) and (name, parent) != ("*", "alias"):
        raise NotAProgram(f"{text} is not a name")
    return name


def _node(name: str, fields: list[str], values: list[Any]) -> ast.AST:
    if not hasattr(ast, name):
        raise NotAProgram(f"{name} needs a newer Python")
    kind, given = getattr(ast, name), dict(zip(fields, values, strict=True))
    if fields != [field for field in FIELDS[name] if field in given or field not in LATE_FIELDS]:
        raise NotAProgram(f"{name} does not have the fields {', '.join(fields)}")
    if given.keys() - set(kind._fields):
        raise NotAProgram(f"this {name} needs a newer Python")
    unused = {field: copy(value) for field, value in LATE_FIELDS.items() if field in kind._fields}
    return kind(**(unused | given), **dict.fromkeys(kind._attributes, 1))


def to_tree(frames: Iterable[str], accessories: Iterable[str]) -> ast.Module:
    """The inverse of `to_pairs`. Nothing is evaluated, and tokens in a wrong order raise `NotAProgram`."""
    open_nodes: list[tuple[str, list[str], list[Any]]] = [("", [], [])]  # name ("[" for a list), fields, values
    ends = 0
    try:
        for frame, leaf in _whole(frames, accessories):
            for atom, context, name, first, field in _atoms(frame):
                if name or atom == "[":
                    open_nodes.append((name or atom, [first], []))
                elif field:
                    open_nodes[-1][1].append(field)
                elif atom in (")", "]"):
                    name, fields, values = open_nodes.pop()
                    if (name == "[") != (atom == "]"):
                        raise NotAProgram("the brackets do not match")
                    open_nodes[-1][2].append(values if name == "[" else _node(name, fields, values))
                elif context:
                    open_nodes[-1][2].append(getattr(ast, context)())
                elif atom != ",":
                    open_nodes[-1][2].append(None if atom == "None" else "u" if atom == "'u'" else int(atom))
            if leaf == END:
                ends += 1
            else:
                open_nodes[-1][2].append(_leaf(leaf, open_nodes[-1][0]))
        ((_, _, (tree,)),) = open_nodes
    except (ValueError, LookupError, AttributeError) as error:
        raise NotAProgram(str(error)) from None
    if not isinstance(tree, ast.Module) or ends != 1:
        raise NotAProgram("the tokens are not one module")
    return tree


def to_source(tree: ast.Module) -> str:
    """Source text that parses. A tree from a model may hold any node in any field."""
    try:
        source = ast.unparse(tree) + "\n"
    except (ValueError, TypeError, LookupError, AttributeError, AssertionError, RecursionError) as error:
        raise NotAProgram(str(error)) from None
    parse(source)
    return source
