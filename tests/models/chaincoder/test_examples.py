import ast
import json
import random
from itertools import product

import numpy as np
import pytest

from rayjobs.models.chaincoder import generate
from rayjobs.models.chaincoder.examples import FRAMES, align, encode_example
from rayjobs.models.chaincoder.families import FAMILIES
from rayjobs.models.chaincoder.syntax import parse, to_pairs
from rayjobs.models.chaincoder.vocabulary import ALIGN, Vocabulary

WORDS = {"7": 7, "-3": -3, "250": 250, "-1000": -1000, "0.5": 0.5, "-2.50": -2.5, "ab": "ab", "007": "007", "-": "-"}
VOCABULARY = Vocabulary.fit({"0.5": 1, "2.5": 1}, {}, size=9)


def encoded(given, wanted, limit=200):
    return np.array(encode_example(given, wanted, VOCABULARY, limit)).reshape(-1, 2)


def test_an_example_is_its_tokenised_literal():
    rng, frames = random.Random(0), set()
    for _ in range(300):
        sides = [[rng.choices(list(WORDS), k=rng.randint(1, 3)) for _ in range(rng.randint(1, 3))] for _ in range(2)]
        literal = tuple([[WORDS[word] for word in line] for line in side] for side in sides)
        expected = to_pairs(parse(repr(literal)), rename=False)
        ours = encoded(*("\n".join(map(" ".join, side)) + "\n" for side in sides))
        assert [VOCABULARY.texts[index] for index in ours[:, 1]] == expected.accessories
        frames |= set(zip(ours[:, 0] - VOCABULARY.first_frame, expected.frames, strict=True))
    assert len(frames) == len(dict(frames)) == len(set(dict(frames).values()))
    assert set(dict(frames)) <= set(range(FRAMES))


def test_the_limit_counts_pairs():
    assert len(encoded("1 2 3", "abc", limit=7)) == 7
    for given in ("1 2 3 4", "9" * 5000, "1 " * 5000):
        assert encode_example(given, "abc", VOCABULARY, 7) is None


def shown(*examples, room=99):
    grid = align([encoded(*example) for example in examples], VOCABULARY.first_frame, room)
    assert ((grid[..., 0] == ALIGN) == (grid[..., 1] == ALIGN)).all()
    return [" ".join("_" if index == ALIGN else VOCABULARY.texts[index] for index in row) for row in grid[..., 1]]


def test_lines_are_right_aligned_in_slots():
    assert shown(("3\n1 2 3", "6"), ("1\n250", "2 4"), ("1\n9", "9")) == [
        "3 1 2 3 _ 6 <end>",
        "1 2 5 0 2 4 <end>",
        "1 _ _ 9 _ 9 <end>",
    ]


def test_examples_of_differing_structure_or_too_wide_are_padded_at_the_end():
    assert shown(("1\n2", "3"), ("4", "5")) == ["1 2 3 <end>", "4 5 <end> _"]
    assert shown(("1\n2", "3"), ("4 5", "6\n7")) == ["1 2 3 <end> _", "4 5 6 7 <end>"]
    assert shown(("1 2", "3"), ("4", "5 6"), room=4) == ["1 2 3 <end>", "4 5 6 <end>"]


@pytest.fixture(scope="module")
def splits():
    return {split: list(generate.problems(split, 10 * len(FAMILIES))) for split in ("train", "valid", "test")}


def test_generated_programs_have_a_loop_and_a_condition_and_give_the_outputs(splits):
    assert len({row["family"] for row in splits["test"]}) >= 20
    for row in splits["test"][: 3 * len(FAMILIES)]:
        for source in row["solutions"]:
            nodes = list(ast.walk(ast.parse(source)))
            assert any(isinstance(node, ast.For | ast.While | ast.comprehension) for node in nodes)
            assert any(isinstance(node, ast.Compare) for node in nodes)
            code = compile(source, "solution", "exec")
            for given, wanted in zip(*row["input_output"].values(), strict=True):
                lines, printed = iter(given.splitlines()), []
                streams = {"input": lines.__next__, "open": lambda _, lines=lines: lines}
                exec(code, streams | {"print": lambda *values, printed=printed: printed.extend(map(str, values))})
                assert printed == wanted.split(), source


def test_no_generated_program_is_in_two_splits():
    def programs(split):
        rows = generate.problems(split, 400, ["range", "divisors"])
        return {source for row in rows for source in row["solutions"]}

    sets = [programs(split) for split in ("train", "valid", "test")]
    assert all(first is second or not first & second for first, second in product(sets, sets))


def test_generation_repeats(splits):
    assert json.dumps(list(generate.problems("valid", 5))) == json.dumps(splits["valid"][:5])
