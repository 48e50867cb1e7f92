import json
import random
import unicodedata

import pytest
from tokenizers.trainers import BpeTrainer

from rayjobs.data import subwords
from rayjobs.data.subwords import Subwords, SubwordSettings
from rayjobs.data.vocabulary import SPECIALS, TEXTS_AT_ONCE, UNK, count_words

TEXTS = [
    'Ein Mädchen sagt: „Hallo, Welt!“ (zweimal) - und geht\'s "gut"?',
    "The x-ray costs $3.50, e.g. 1,000% more . . .",
    "猫が好きです。 नमस्ते दुनिया 🙂",
    "literal <eos> <pad> <bos> <unk> markers",
]
RNG = random.Random(0)
TIED = [" ".join("".join(RNG.choices("abcdef", k=RNG.randint(1, 6))) for _ in range(9)) for _ in range(60)]


def fit(texts, **keys):
    return Subwords.fit(count_words(texts, lower=False), SubwordSettings(**keys))


@pytest.mark.parametrize("text", TEXTS)
def test_decoding_gives_the_text_back_and_text_cannot_spell_a_marker(text):
    vocabulary = Subwords(**json.loads(json.dumps(fit(TEXTS, min_count=1).state())))
    ids, lengths = vocabulary.encode([text, " \u2028"])
    assert lengths.tolist() == [len(ids), 0]
    assert vocabulary.decode(ids.tolist()) == text
    assert ids.min() >= len(SPECIALS)
    untidy = " " + unicodedata.normalize("NFD", text).replace(" ", "\t\u00a0") + "\f"
    assert vocabulary.encode([untidy])[0].tolist() == ids.tolist()


def test_training_on_counts_equals_training_on_the_text_in_any_order():
    plain = Subwords(SPECIALS, []).tokenizer
    trainer = BpeTrainer(vocab_size=150, min_frequency=2, special_tokens=list(SPECIALS), show_progress=False)
    plain.train_from_iterator(TIED + TEXTS, trainer)
    for seed in range(4):
        vocabulary = fit(random.Random(seed).sample(TIED + TEXTS, len(TIED + TEXTS)), size=150)
        assert len(vocabulary) == 150
        assert vocabulary.tokenizer.get_vocab() == plain.get_vocab()
        assert vocabulary.merges == json.loads(plain.to_str())["model"]["merges"]


def test_scaled_counts_keep_the_frequent_words_and_the_rare_characters(monkeypatch):
    monkeypatch.setattr(subwords, "MOST_WORDS", 50)
    vocabulary = fit(["often " * 900, "less " * 100, "ß"], size=19)
    ids, lengths = vocabulary.encode(["often", "less", "ß"])
    assert lengths[0] == 1 < lengths[1]
    assert UNK not in ids


def test_case_folding_and_unseen_characters():
    vocabulary = fit(["Hello hello"], lower=True)
    assert vocabulary.decode(vocabulary.encode(["HELLO"])[0].tolist()) == "hello"
    assert vocabulary.encode(["hello?"])[0].tolist()[1:] == [UNK]


@pytest.mark.parametrize("count", [0, 2 * TEXTS_AT_ONCE + 1])
def test_many_texts_are_encoded_as_each_is_alone(count):
    vocabulary, texts = fit(TIED), random.Random(0).choices([*TIED, ""], k=count)
    alone = [vocabulary.tokenizer.encode(text).ids for text in texts]
    ids, lengths = vocabulary.encode(texts)
    assert ids.tolist() == [each for some in alone for each in some]
    assert lengths.tolist() == list(map(len, alone))
