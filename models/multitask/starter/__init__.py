"""Made-up facts about people, as questions with passages, matching pairs and plain text."""

import json
import random
from pathlib import Path
from typing import Any

NAMES = ["Ada", "Boris", "Chen", "Dara", "Emil", "Farah", "Goran", "Hana", "Ivo", "Jun", "Kofi", "Lena"]
# A question, the sentence that answers it, and its possible answers.
FACTS = [
    ("Where does {} live?", "{} lives in {}.", ["Oslo", "Lima", "Cape Town", "New Delhi", "Kyoto", "San Juan"]),
    ("What is the job of {}?", "{} works as a {}.", ["baker", "pilot", "bus driver", "nurse", "piano tuner"]),
    ("When was {} born?", "{} was born in {}.", [str(year) for year in range(1970, 1990)]),
    ("Which pet has {}?", "{} keeps a {}.", ["cat", "parrot", "guinea pig", "goat", "tree frog"]),
]


def _paragraph(rng: random.Random, number: int) -> dict[str, Any]:
    """Three of the four facts, in any order. The question about the fourth is unanswerable."""
    name, context, questions = rng.choice(NAMES), "", []
    for index, (question, sentence, values) in enumerate(rng.sample(FACTS, len(FACTS))):
        answers = []
        if index:
            value = rng.choice(values)
            context += sentence.format(name, value) + " "
            answers.append({"text": value, "answer_start": context.rindex(value)})
        entry = {"id": f"q{number}-{index}", "question": question.format(name), "answers": answers}
        questions.append(entry | {"is_impossible": not answers})
    return {"context": context.strip(), "qas": questions}


def _pair(rng: random.Random) -> str:
    name, label, (asked, other) = rng.choice(NAMES), rng.randrange(2), rng.sample(FACTS, 2)
    _, sentence, values = asked if label else other
    return f"{label}\t{asked[0].format(name)}\t{sentence.format(name, rng.choice(values))}"


def write_data(folder: Path) -> None:
    rng, data = random.Random(0), folder / "data"
    data.mkdir(parents=True, exist_ok=True)
    for split, size in (("train", 300), ("valid", 25), ("test", 25)):
        article = {"title": "People", "paragraphs": [_paragraph(rng, number) for number in range(size)]}
        (data / f"questions.{split}.json").write_text(json.dumps({"version": "v2.0", "data": [article]}))
        pairs = ["label\ttext\tpair", *(_pair(rng) for _ in range(2 * size))]
        (data / f"pairs.{split}.tsv").write_text("\n".join(pairs) + "\n")
        lines = [_paragraph(rng, number)["context"] for number in range(size)]
        (data / f"text.{split}.txt").write_text("\n".join(lines) + "\n")
    paragraph = _paragraph(rng, 0)
    rows = [{"id": qa["id"], "question": qa["question"], "context": paragraph["context"]} for qa in paragraph["qas"]]
    (folder / "predict.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
