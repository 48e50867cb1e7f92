"""Windows over a passage, the best answers across them, and SQuAD's scores."""

import re
import string
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rayjobs.models.multitask.settings import Settings

_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(a|an|the)\b")


def windows(length: int, size: int, stride: int) -> list[range]:
    """The tokens of each window over a passage of `length` tokens."""
    stride = min(size, stride)
    return [range(start, min(start + size, length)) for start in range(0, max(length - size, 0) + stride, stride)]


def best_windows(spans: Sequence[range]) -> np.ndarray:
    """For each token of the passage, the window that gives it the most context. The first wins a tie."""
    best, owners = np.full(spans[-1].stop, -1.0), np.zeros(spans[-1].stop, np.int64)
    for index, span in enumerate(spans):
        left, part = np.arange(len(span)), slice(span.start, span.stop)
        context = np.minimum(left, left[::-1]) + 0.01 * len(span)
        owners[part][context > best[part]] = index
        best[part] = np.maximum(best[part], context)
    return owners


def token_span(offsets: np.ndarray, start: int, end: int) -> tuple[int, int] | None:
    """The first and last token that overlap a range of characters. `offsets` is [tokens, 2]."""
    inside = np.flatnonzero((offsets[:, 1] > start) & (offsets[:, 0] < end))
    return (int(inside[0]), int(inside[-1])) if len(inside) else None


class Passage(NamedTuple):
    """A passage as one question sees it."""

    text: str
    offsets: np.ndarray
    """Each token's range of characters, [tokens, 2]."""
    windows: list[range]
    lead: int
    """The tokens before the passage in each sequence: the question and its markers."""


def best_answers(passage: Passage, logits: Sequence[np.ndarray], settings: Settings, keep: int) -> list[dict[str, Any]]:
    """Up to `keep` different answers, the best first. `logits` is [length, 2] for each window, without padding."""
    owners = best_windows(passage.windows) if len(logits) > 1 else None
    candidates = []
    for index, (window, scores) in enumerate(zip(passage.windows, logits, strict=True)):
        shift = window.start - passage.lead
        top = np.argsort(-scores, 0, kind="stable")[: settings.n_best].T + shift
        starts, ends = (side[(side >= window.start) & (side < window.stop)] for side in top)
        if owners is not None:
            starts = starts[owners[starts] == index]
        extent = ends - starts[:, None]
        left, right = np.nonzero((extent >= 0) & (extent < settings.answer_length))
        first, last = starts[left], ends[right]
        candidates.append(np.stack([first, last, scores[first - shift, 0], scores[last - shift, 1]], 1))
    table = np.concatenate(candidates)
    answers: dict[str, dict[str, Any]] = {}
    for row in np.argsort(-table[:, 2:].sum(1), kind="stable"):
        first, last, start_logit, end_logit = table[row].tolist()
        start, end = int(passage.offsets[int(first), 0]), int(passage.offsets[int(last), 1])
        # Some tokenisers count the space before a word as part of it.
        if text := passage.text[start:end].strip():
            start = passage.text.index(text, start)
            answer = {"text": text, "start": start, "end": start + len(text)}
            answers.setdefault(text, answer | {"start_logit": start_logit, "end_logit": end_logit})
        if len(answers) == keep:
            break
    return list(answers.values())


def decide(
    passage: Passage, logits: Sequence[np.ndarray], settings: Settings, *, unanswerable: bool, keep: int
) -> dict[str, Any]:
    """A question's `answer`, its `n_best` list and, where it may be unanswerable, its `null_odds`."""
    answers = best_answers(passage, logits, settings, keep)
    scores = np.array([answer["start_logit"] + answer["end_logit"] for answer in answers])
    weights = np.exp(scores - scores.max(initial=-np.inf))
    for answer, probability in zip(answers, (weights / weights.sum()).tolist(), strict=True):
        answer["probability"] = probability
    result: dict[str, Any] = {"answer": answers[0]["text"] if answers else "empty"}
    if unanswerable:
        odds = min(float(window[0].sum()) for window in logits) - float(scores[0]) if answers else None
        result["null_odds"] = odds
        if odds is None or odds > settings.null_threshold:
            result["answer"] = ""
    return result | {"n_best": answers}


def _words(text: str) -> list[str]:
    return _ARTICLES.sub(" ", text.lower().translate(_PUNCTUATION)).split()


def score(answer: str, golds: Sequence[str]) -> tuple[float, float]:
    """Exact match and F1, each the best over the gold answers. With no gold answer, only an empty one is right."""
    words, exact, f1 = _words(answer), 0.0, 0.0
    for gold in [each for each in map(_words, golds) if each] or [[]]:
        shared = (Counter(words) & Counter(gold)).total()
        exact = max(exact, float(words == gold))
        f1 = max(f1, 2 * shared / (len(words) + len(gold)) if shared else float(words == gold))
    return exact, f1
