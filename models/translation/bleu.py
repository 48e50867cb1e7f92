"""sacreBLEU as counts that add up over batches and workers."""

from importlib.util import find_spec
from typing import Any

import numpy as np

from rayjobs.errors import UserError

INSTALL = "pip install sacrebleu"


def is_installed() -> bool:
    return find_spec("sacrebleu") is not None


class Bleu:
    def __init__(self, tokenizer: str, *, lower: bool) -> None:
        try:
            from sacrebleu.metrics import BLEU
        except ImportError:
            raise UserError(f"BLEU needs sacrebleu. Run {INSTALL}, or set task.bleu=never.") from None
        self.metric = BLEU(lowercase=lower, force=True, tokenize=tokenizer)

    def counts(self, translations: list[str], references: list[str]) -> np.ndarray:
        """Matched n-grams and all n-grams for n of 1 to 4, then both sides' lengths in words."""
        score = self.metric.corpus_score(translations, [references])
        return np.array([*score.counts, *score.totals, score.sys_len, score.ref_len])

    def metrics(self, summed: Any) -> dict[str, float]:
        counts = [int(count) for count in summed]
        score = self.metric.compute_bleu(counts[:4], counts[4:8], *counts[8:], smooth_method=self.metric.smooth_method)
        return {"bleu": score.score, "length_ratio": score.ratio}
