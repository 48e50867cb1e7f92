import random
from collections import Counter

import pytest
from tokenizers import normalizers, pre_tokenizers

from rayjobs.models.multitask.settings import Scratch
from rayjobs.models.multitask.tokens import count_words


@pytest.mark.parametrize("lower", [False, True])
def test_words_are_counted_as_berts_tokeniser_splits_whole_texts(lower):
    rng = random.Random(0)
    texts = ["".join(rng.choices("aBΣé\u0301中.'  \t\n\x1c\xa0\u200b", k=30)) for _ in range(300)]
    normalizer, splitter = normalizers.BertNormalizer(lowercase=lower), pre_tokenizers.BertPreTokenizer()
    words = (word for text in texts for word, _ in splitter.pre_tokenize_str(normalizer.normalize_str(text)))
    assert count_words(texts, Scratch(lower=lower)) == Counter(words)
