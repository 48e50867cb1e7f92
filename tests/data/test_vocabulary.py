from rayjobs.data.vocabulary import SPECIALS, UNK, VocabSettings, Vocabulary, count_words

TEXT = ["The the THE cat cat dog", "<unk> <eos> bird bird Dog"]


def fit(**settings):
    chosen = VocabSettings(**settings)
    return Vocabulary.fit(count_words(TEXT, lower=chosen.lower), chosen)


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
