import math

import numpy as np
import pytest

from rayjobs.models.multitask.settings import Settings
from rayjobs.models.multitask.spans import Passage, decide, score, windows


def passage_of(words, size, stride, lead=3):
    ends = np.cumsum([len(word) + 1 for word in words], dtype=int) - 1
    offsets = np.stack([ends - [len(word) for word in words], ends], 1)
    return Passage(" ".join(words), offsets, windows(len(words), size, stride), lead)


def plain_search(words, passage, logits, top, longest):
    """The published procedure, one candidate at a time."""

    def best_window(token):
        context = [
            min(token - w.start, w.stop - 1 - token) + 0.01 * len(w) if token in w else -1 for w in passage.windows
        ]
        return context.index(max(context))

    found = []
    for index, (window, scores) in enumerate(zip(passage.windows, logits, strict=True)):
        starts, ends = (sorted(range(len(side)), key=lambda at: -side[at])[:top] for side in scores.T)
        for start in starts:
            for end in ends:
                first, last = start - passage.lead + window.start, end - passage.lead + window.start
                if first in window and last in window and 0 <= last - first < longest and best_window(first) == index:
                    found.append((scores[start, 0] + scores[end, 1], " ".join(words[first : last + 1])))
    best = {}
    for total, text in sorted(found, reverse=True):
        best.setdefault(text, total)
    kept = list(best.items())[:top]
    return [(text, math.exp(total) / sum(math.exp(each) for _, each in kept)) for text, total in kept]


def test_the_n_best_list_equals_a_plain_search():
    rng = np.random.default_rng(0)
    for _ in range(100):
        words = list(rng.choice(["x", "yy", "zzz"], rng.integers(1, 40)))
        passage = passage_of(words, int(rng.integers(4, 16)), int(rng.integers(1, 20)))
        logits = [rng.normal(size=(len(window) + 4, 2)) for window in passage.windows]
        found = decide(passage, logits, Settings(n_best=6, answer_length=4), unanswerable=False, keep=6)
        expected = plain_search(words, passage, logits, 6, 4)
        assert [each["text"] for each in found["n_best"]] == [text for text, _ in expected]
        assert [each["probability"] for each in found["n_best"]] == pytest.approx([p for _, p in expected])
        assert found["answer"] == (expected[0][0] if expected else "empty")
        assert all(passage.text[each["start"] : each["end"]] == each["text"] for each in found["n_best"])


def test_windows_advance_by_the_stride_until_one_reaches_the_end():
    assert windows(500, 317, 128) == [range(0, 317), range(128, 445), range(256, 500)]
    assert windows(10, 4, 128) == [range(0, 4), range(4, 8), range(8, 10)]
    assert windows(317, 317, 128) == [range(317)]


@pytest.mark.parametrize(("threshold", "answer"), [(0.5, ""), (1.0, "b")])
def test_the_null_score_is_the_lowest_over_windows(threshold, answer):
    passage, logits = passage_of(list("abcd"), 2, 2), [np.zeros((6, 2)), np.zeros((6, 2))]
    logits[0][0], logits[1][0], logits[0][4] = 9, 2.5, 2
    found = decide(passage, logits, Settings(null_threshold=threshold), unanswerable=True, keep=1)
    assert (found["answer"], found["null_odds"]) == (answer, 1.0)


@pytest.mark.parametrize(("unanswerable", "answer"), [(False, "empty"), (True, "")])
def test_a_question_with_no_candidate(unanswerable, answer):
    found = decide(passage_of([], 4, 4), [np.zeros((4, 2))], Settings(), unanswerable=unanswerable, keep=20)
    assert (found["answer"], found["n_best"]) == (answer, [])


@pytest.mark.parametrize(
    ("answer", "golds", "expected"),
    [
        ("The Denver  Broncos!", ["Panthers", "denver broncos"], (1, 1)),
        ("in New York", ["New York City Hall", "York"], (0, 4 / 7)),
        ("go go go", ["go"], (0, 0.5)),
        ("theatre", ["atre"], (0, 0)),
        ("", [], (1, 1)),
        ("Rome", [], (0, 0)),
        ("", ["Rome", "the"], (0, 0)),
    ],
)
def test_scores_worked_by_hand(answer, golds, expected):
    assert score(answer, golds) == pytest.approx(expected)
