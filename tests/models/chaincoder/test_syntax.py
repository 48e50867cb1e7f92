import ast
import contextlib
import io
import json
import os
import random
import runpy
import shutil
import subprocess
import sys
import sysconfig
from collections import Counter
from pathlib import Path

import pytest

from rayjobs.models.chaincoder.grammar import FIELDS, LATE_FIELDS
from rayjobs.models.chaincoder.syntax import END, HOLD, NotAProgram, parse, to_pairs, to_source, to_tree
from rayjobs.models.chaincoder.vocabulary import BOS, EOS, SEP, Vocabulary

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
checks = runpy.run_path(str(HERE / "round_trip.py"))
same_tree = checks["same_tree"]
BASE = Vocabulary()

AWKWARD = [
    "",
    "x = 1, 1.0, True, 1j, None, ..., b'', '', u'a', 'None', 0.1 + 0.2, 1e999, 5e-324, 10**40, 200, 201",
    r"s = '\0\\\'\"\n\ud800é\U0001f600<end>', b'\xff\x00a'",
    "größe = 1\nprint(größe, naïve.中文)",
    "from ...a.b import c as d\nfrom . import *\nimport os.path",
    "f'{x!r:>{w}} {y=} a' 'b' f'{z:.2f}{{}}{q:{a}{b}}{e:}'",
    "def f(a, /, b=1, *c, d, e=2, **g) -> int:\n    'doc'\n    global h\n    return",
    "async def f():\n    async for x in y:\n        async with a as b, c:\n            await [z async for z in x]",
    "match p:\n    case {'a': [1, *r], **k} | P(x=None, y=True) as q if r:\n        pass\n    case _:\n        pass",
    "try:\n    pass\nexcept* E as e:\n    raise\nfinally:\n    del a[1:, ::2], b.c",
    "(x): int = {**a, 1: 2}\n...\n5\n()\n[]",
    "var_0 = var_1 + func_0(lambda var_in_1: var_in_0)",
    "\n".join(f"name{number} = {number}" for number in range(300)),
]


def pairs_of(source):
    return to_pairs(parse(source))


def decoded(source):
    return to_source(BASE.decode(BASE.encode(pairs_of(source))))


def test_the_published_pairs():
    pairs = pairs_of("n = int(input())\nprint(n + 250)")
    assert list(zip(pairs.frames, pairs.accessories, strict=True)) == [
        ("Module(body=[Assign(targets=[Name(id=", "var_0"),
        (",ctx=Store())],value=Call(func=Name(id=", "int"),
        (",ctx=Load()),args=[Call(func=Name(id=", "input"),
        (",ctx=Load()),args=[],keywords=[])],keywords=[]),type_comment=None),Expr(value=Call(func=Name(id=", "print"),
        (",ctx=Load()),args=[BinOp(left=Name(id=", "var_0"),
        (",ctx=Load()),op=", "Add()"),
        (",right=Constant(value=", "2"),
        (HOLD, "5"),
        (HOLD, "0"),
        (",kind=None))],keywords=[]))],type_ignores=[])", END),
    ]
    assert pairs.outline == [pairs.frames[0], pairs.frames[3]]
    assert pairs.hint == []


def test_a_target_has_four_parts_and_the_hint_is_what_loops_hold():
    pairs = pairs_of("s = 0\nfor i in a:\n    while i:\n        break\n    s += 7\nprint(s)\nwhile s: pass")
    assert pairs.hint == ["var_1", "a", "var_1", "Break()", "var_0", "Add()", "7", "var_0", "Pass()"]
    assert len(pairs.outline) == 4
    vocabulary = Vocabulary.fit(Counter(pairs.accessories), Counter(pairs.frames), size=100)
    parts = [*pairs.outline, "<sep>", *pairs.hint, "<sep>", *pairs.frames, "<sep>", *pairs.accessories]
    assert [vocabulary.texts[index] for index in vocabulary.encode(pairs)] == ["<bos>", *parts, "<eos>"]


def test_equal_values_of_different_types_have_different_ids():
    pairs = pairs_of("[1, 1.0, True, '1', b'1', a, 'a']")
    vocabulary = Vocabulary.fit(Counter(pairs.accessories), {}, size=100)
    assert len({tuple(vocabulary.content[each]) for each in pairs.accessories[:-1]}) == 7


def test_names_come_from_four_pools_by_first_appearance():
    source = "import m\nz = 1\ndef g(p):\n    q = len(p)\nclass K: pass\nK = p = g = m.z(q, sep=z)\nsum = 0"
    assert " ".join(decoded(source).split()) == (
        "import m var_0 = 1 def func_0(var_in_0): var_1 = len(var_in_0) class Class_0: pass "
        "Class_0 = var_in_0 = func_0 = m.z(var_1, sep=var_0) sum = 0"
    )


@pytest.mark.parametrize(
    "source",
    [
        "def f(size, end): print(size, end=end)\nf(size=1, end='!')",
        "class A:\n    if 1: limit = 3\n    def get(self): return self.limit\nprint(A().get())",
        "from math import *\ngcd = gcd(4, 6)\nprint(gcd)",
        "a, b = 1, 2\nprint(eval('a + b'))",
        "def f(a): print(a)\nf(**{'a': 1})",
        "from collections import deque\npopleft = deque([1]).popleft()\nprint(f'{popleft=}')",
        "print(max(1, 2))\nmax = 3\nprint(max)",
    ],
)
def test_renaming_keeps_what_a_program_prints(source):
    def printed(text):
        with contextlib.redirect_stdout(io.StringIO()) as output:
            exec(text, {})
        return output.getvalue()

    assert printed(decoded(source)) == printed(source) != ""


@pytest.mark.parametrize("source", AWKWARD, ids=range(len(AWKWARD)))
def test_awkward_programs_round_trip(source):
    assert same_tree(parse(source), parse(decoded(source)))


def test_the_comparison_notices_differences():
    for first, second in [("a = b", "c = c"), ("1", "1.0"), ("a.b", "a.c"), ("f'{a}x'", "f'{a}y'"), ("x='a'", "x='b'")]:
        assert not same_tree(parse(first), parse(second))


def test_depth_has_no_limit_of_its_own():
    tree = parse("+".join("a" * 2000))
    assert same_tree(tree, BASE.decode(BASE.encode(to_pairs(tree))))


def random_program(rng):
    def name():
        return rng.choice(["a", "b", "var_0", "func_0", "len", "été", f"n{rng.randrange(99)}"])

    def expression(depth):
        if not depth:
            text = "".join(
                chr(rng.choice([rng.randrange(128), rng.randrange(0x110000)])) for _ in range(rng.randrange(4))
            )
            number = rng.choice([rng.randrange(400), rng.getrandbits(90), rng.random() * 10.0 ** rng.randint(-30, 30)])
            return rng.choice([name(), name(), ascii(text), repr(rng.randbytes(2)), f"({number!r})", "None"])
        form = rng.choice(
            [
                "(# + #)",
                "(-#)",
                "(# < # is not #)",
                "(# and #)",
                "[#, *#]",
                "{#: #}",
                "#[#:, #]",
                "#.@",
                "#(#, @=#)",
                "(lambda @=#: #)",
                "(# if # else #)",
                "[# for @ in # if #]",
                "(@ := #)",
                "f'{@!r:{@}} x'",
                "()",
            ]
        )
        return fill(form, depth - 1)

    def fill(form, depth):
        return "".join({"#": lambda: expression(rng.randint(0, depth)), "@": name}.get(c, c.__str__)() for c in form)

    def block(depth):
        lines = []
        for _ in range(rng.randint(1, 3)):
            if depth and rng.random() < 0.5:
                heads = ["if #:", "for @ in #:", "while #:", "def @(@, *z):", "class @(#):", "with # as @:"]
                lines += [fill(rng.choice(heads), 2), *(" " + line for line in block(depth - 1))]
            else:
                lines.append(fill(rng.choice(["@ = #", "@ //= #", "#", "return", "pass", "import @", "assert #"]), 3))
        return lines

    return "\n".join(block(3))


@pytest.mark.parametrize("size", [0, 20, 10_000])
def test_random_programs_round_trip_whatever_the_vocabulary(size):
    rng = random.Random(size)
    trees = [parse(random_program(rng)) for _ in range(120)]
    seen = [to_pairs(tree) for tree in trees[:60]]
    content, frames = (Counter(t for pairs in seen for t in getattr(pairs, part)) for part in ("accessories", "frames"))
    vocabulary = Vocabulary(**json.loads(json.dumps(Vocabulary.fit(content, frames, size=size).state())))
    assert len(vocabulary) <= len(BASE) + 2 * size
    for tree in trees:
        assert same_tree(tree, parse(to_source(vocabulary.decode(vocabulary.encode(to_pairs(tree))))))


def test_damaged_tokens_raise_only_one_error():
    rng = random.Random(0)
    outcomes = Counter()
    for _ in range(400):
        ids = BASE.encode(pairs_of(rng.choice(AWKWARD[1:-1])))
        at = rng.randrange(len(ids))
        ids[at] = rng.choice([rng.choice(ids), ids[at - 1], rng.randrange(len(BASE))])
        try:
            outcomes[type(ast.parse(to_source(BASE.decode(ids))))] += 1
        except NotAProgram:
            outcomes[NotAProgram] += 1
    assert min(outcomes[ast.Module], outcomes[NotAProgram]) > 40
    for ids in ([], [EOS], [BOS, SEP, SEP, SEP, EOS]):
        with pytest.raises(NotAProgram):
            BASE.decode(ids)


def test_a_leaf_is_never_evaluated():
    with pytest.raises(NotAProgram):
        to_tree(pairs_of("1").frames, ["print(1)", END])


def test_the_written_grammar_is_this_interpreters():
    for name, fields in FIELDS.items():
        if hasattr(ast, name):
            own = getattr(ast, name)._fields
            assert own == tuple(field for field in fields if field in own or field not in LATE_FIELDS)


def test_standard_library_modules_round_trip():
    counts, _ = checks["check"](Path(sysconfig.get_path("stdlib")) / "tomllib", BASE)
    assert counts == {"same": 4}


def test_mbpp_round_trips():
    if not (file := ROOT / "../shared/data/mbpp/mbpp.jsonl").exists():
        pytest.skip("needs MBPP in ../shared/data")
    assert checks["check"](file, BASE)[0] == {"same": 974}


@pytest.mark.parametrize("minor", [minor for minor in (11, 12, 13) if minor != sys.version_info.minor])
def test_other_pythons_give_the_same_ids(minor, tmp_path):
    found = [*Path.home().glob(f".pyenv/versions/3.{minor}.*/bin/python"), shutil.which(f"python3.{minor}")]
    if not found[0] or subprocess.run([found[0], "-V"], capture_output=True).returncode:
        pytest.skip(f"needs Python 3.{minor}")
    rng = random.Random(1)
    file, newer = tmp_path / "common.jsonl", tmp_path / "newer.jsonl"
    sources = [*AWKWARD, *(random_program(rng) for _ in range(30))]
    file.write_text("".join(json.dumps({"code": source}) + "\n" for source in sources))
    newer.write_text(json.dumps({"code": "type A[T: int, *U, **V] = T\ndef f[T](x: T): pass\nclass C[T]: pass"}))
    command = [found[0], HERE / "round_trip.py", file, newer]
    lines = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, text=True).splitlines()
    counts, digest = checks["check"](file, BASE)
    assert counts == {"same": len(sources)}
    assert lines[0].endswith(f"{counts} {digest}")
    assert ("{'same': 1}" in lines[1]) == (minor > 11)
