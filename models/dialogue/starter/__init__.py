"""Demo data: small talk from templates. A reply takes up its utterance's subject, in one of several ways."""

import random
from pathlib import Path

SUBJECTS = {
    "food": ["soup", "rice", "bread", "fish", "cake", "salad"],
    "place": ["park", "station", "market", "library", "beach", "museum"],
    "day": ["monday", "tuesday", "friday", "saturday", "sunday"],
}
EXCHANGES = {
    "would you like some {food} ?": ["yes , i love {food} .", "no {food} for me , thanks .", "is the {food} fresh ?"],
    "who made the {food} ?": ["i made the {food} myself .", "the {food} is from the shop ."],
    "where is the {place} ?": ["the {place} is down the road .", "sorry , i do not know the {place} ."],
    "shall we go to the {place} on {day} ?": ["yes , {day} suits me .", "no , the {place} is closed on {day} ."],
    "are you free on {day} ?": ["i work on {day} .", "yes , see you on {day} !", "why {day} ?"],
    "how are you ?": ["fine , thanks .", "a little tired .", "very well , and you ?"],
}
OPENINGS = ["", "", "hello , ", "excuse me , ", "tell me , ", "by the way , "]


def _exchange(rng: random.Random) -> tuple[str, str]:
    utterance = rng.choice(list(EXCHANGES))
    subjects = {kind: rng.choice(words) for kind, words in SUBJECTS.items()}
    return rng.choice(OPENINGS) + utterance.format(**subjects), rng.choice(EXCHANGES[utterance]).format(**subjects)


def write_data(folder: Path) -> None:
    rng = random.Random(0)
    (folder / "corpus").mkdir(parents=True, exist_ok=True)
    for split, pairs in {"train": 2000, "valid": 200, "test": 200}.items():
        sides = zip(*(_exchange(rng) for _ in range(pairs)), strict=True)
        for side, lines in zip(("src", "tgt"), sides, strict=True):
            (folder / "corpus" / f"{split}.{side}").write_text("\n".join(lines) + "\n", encoding="utf-8")
    (folder / "predict.txt").write_text("".join(f"{_exchange(rng)[0]}\n" for _ in range(8)), encoding="utf-8")
