"""Demo data: English, and an invented language with adjectives after nouns, agreement, and the verb last."""

import random
from pathlib import Path

NOUNS = {"cat": "miro", "dog": "bako", "bird": "tila", "fox": "runa", "horse": "kelo", "child": "nima", "owl": "hudo"}
ADJECTIVES = {"small": "pik", "old": "vem", "red": "sor", "quiet": "lun", "quick": "zar", "tired": "dom"}
VERBS = {"sees": "okat", "follows": "sekut", "hears": "audet", "finds": "trovit", "greets": "salut"}
ADVERBS = {"today": "hodi", "again": "denu", "outside": "ekste"}


def _phrase(rng: random.Random, ending: str) -> tuple[list[str], list[str]]:
    noun = rng.choice(list(NOUNS))
    adjectives = rng.sample(list(ADJECTIVES), rng.randrange(2))
    agreeing = [ADJECTIVES[adjective] + NOUNS[noun][-1] for adjective in adjectives]
    return ["the", *adjectives, noun], [NOUNS[noun] + ending, *agreeing]


def _pair(rng: random.Random) -> tuple[str, str]:
    (subject, doer), (thing, done_to) = _phrase(rng, ""), _phrase(rng, "n")
    verb, adverbs = rng.choice(list(VERBS)), rng.sample(list(ADVERBS), rng.randrange(2))
    source = [*subject, verb, *thing, *adverbs]
    target = [*doer, *done_to, *(ADVERBS[adverb] for adverb in adverbs), VERBS[verb]]
    return " ".join(source).capitalize() + ".", " ".join(target).capitalize() + "."


def write_data(folder: Path) -> None:
    rng = random.Random(0)
    pairs = list(dict.fromkeys(_pair(rng) for _ in range(4000)))  # no sentence is in two splits
    rng.shuffle(pairs)
    (folder / "corpus").mkdir(parents=True, exist_ok=True)
    for split, some in {"valid": pairs[:100], "test": pairs[100:200], "train": pairs[200:]}.items():
        for side, lines in zip(("src", "tgt"), zip(*some, strict=True), strict=True):
            (folder / "corpus" / f"{split}.{side}").write_text("\n".join(lines) + "\n", encoding="utf-8")
    (folder / "predict.txt").write_text("".join(f"{source}\n" for source, _ in pairs[100:110]), encoding="utf-8")
