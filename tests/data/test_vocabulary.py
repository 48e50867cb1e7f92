import random
import sys
from collections import Counter

import pytest

from rayjobs.data.vocabulary import SPECIALS, UNK, VocabSettings, Vocabulary, count_words

TEXT = ["The the THE cat cat dog", "<unk> <eos> bird bird Dog"]


def fit(**settings):
    chosen = VocabSettings(**settings)
    return Vocabulary.fit(count_words(TEXT, lower=chosen.lower), chosen)


@pytest.mark.parametrize("lower", [False, True])
def test_words_are_those_of_pythons_split(lower):
    rng, spaces = random.Random(0), [each for each in map(chr, range(sys.maxunicode)) if each.isspace()]
    for _ in range(300):
        letters = [*"aAΣİ中\0\u200b", *rng.sample(spaces, 4)]
        texts = ["".join(rng.choices(letters, k=rng.randrange(8))) for _ in range(rng.randrange(5))]
        split = [(text.lower() if lower else text).split() for text in texts]
        words = [word for each in split for word in each]
        assert count_words(iter(texts), lower=lower) == Counter(words)
        vocabulary = Vocabulary([*SPECIALS, *sorted(set(words[::2]))], lower=lower)
        ids, lengths = vocabulary.encode(texts)
        assert ids.tolist() == [vocabulary.ids.get(word, UNK) for word in words]
        assert lengths.tolist() == list(map(len, split))


def test_words_are_lowered_before_they_are_counted():
    assert fit(lower=True, min_count=2).words == [*SPECIALS, "the", "bird", "cat", "dog"]
    assert fit(min_count=2).words == [*SPECIALS, "bird", "cat"]


def test_size_cap_and_word_list(tmp_path):
    assert fit(lower=True, size=1).words == [*SPECIALS, "the"]
    (tmp_path / "words").write_bytes(b"\xef\xbb\xbfDog 0.1 0.2\r\n\r\nfish\r\ncat\r\n")
    assert fit(lower=True, words=str(tmp_path / "words")).words == [*SPECIALS, "cat", "dog"]


def test_text_cannot_spell_a_marker():
    ids, lengths = fit(lower=True).encode(["<pad> <eos> THE fish", ""])
    assert ids.tolist() == [UNK, UNK, len(SPECIALS), UNK]
    assert lengths.tolist() == [4, 0]
