"""`rayjobs prepare` on a large text, as a whole process, beside the bare work that it cannot avoid.

Set CORPUS_MB for another size than 1 GB. Memory is compared with that for a tenth of it.
"""

import os
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from itertools import repeat
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import yaml
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from benchmarks.harness import Row
from benchmarks.processes import memory_of, watch
from rayjobs.hosts.embedded import usable_cores

CORPUS_MB = int(os.environ.get("CORPUS_MB", 1000))
BARE_MB, WORDS, SUBWORDS = 16, 500_000, 32_000
BARE_BATCHES = (256, 2048, 16_384)


def _words(rng: np.random.Generator) -> pa.Array:
    """By rank. Rarer ones have more syllables, which makes a mean of five letters in running text."""
    syllables = [start + vowel + end for start in ("", *"bcdfghlmnprstw") for vowel in "aeiou" for end in ("", *"nrst")]
    lengths = 1 + rng.poisson(np.log10(np.arange(1, WORDS + 1)) / 3.5)
    return _joined(pa.array(syllables).take(rng.integers(len(syllables), size=lengths.sum())), lengths, "")


def _joined(parts: pa.Array, lengths: np.ndarray, between: str) -> pa.Array:
    return pc.binary_join(pa.ListArray.from_arrays(np.append(0, lengths.cumsum()), parts), between)


def write_corpus(file: Path, megabytes: int) -> None:
    """Zipf-distributed words, in lines with a log-normal length of about 40."""
    rng = np.random.default_rng(0)
    words = _words(rng)
    with file.open("wb") as text:
        while text.tell() < megabytes * 1e6:
            lengths = rng.lognormal(3.4, 0.8, 4096).astype(int) + 1
            lines = _joined(words.take((WORDS ** rng.random(lengths.sum())).astype(int) - 1), lengths, " ")
            text.write("".join(f"{line}.\n" for line in lines.to_pylist()).encode())


def train_tokenizer(lines: list[str]) -> Tokenizer:
    """A byte-level BPE, as GPT-2 has."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=SUBWORDS, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(lines, trainer)
    return tokenizer


def _rate(work: Callable[[list[str]], object], lines: list[str], batch: int) -> float:
    """In MB/s, with the text already in memory and the results thrown away."""
    start = time.perf_counter()
    for first in range(0, len(lines), batch):
        work(lines[first : first + batch])
    return sum(len(line) + 1 for line in lines) / 1e6 / (time.perf_counter() - start)


def _bare_words(lines: list[str]) -> float:
    """Counting words and then looking them up, on one core."""
    counts = Counter[str]()
    counting = _rate(lambda some: counts.update(" ".join(some).split()), lines, 256)
    ids = {word: index for index, (word, _) in enumerate(counts.most_common(50_000))}
    looking_up = _rate(lambda some: list(map(ids.get, " ".join(some).split(), repeat(0))), lines, 256)
    return 1 / (1 / counting + 1 / looking_up)


def _prepare(corpus: Path, **task: str) -> tuple[float, float]:
    """The command's MB/s, and the peak MB of all its processes."""
    with tempfile.TemporaryDirectory() as folder:
        sources = {"text": {"train": str(corpus)}}
        config = {"task": {"type": "lm", "window": 256, **task}, "sources": sources, "train": {"steps": 1}}
        Path(folder, "train.yaml").write_text(yaml.safe_dump(config))
        samples = watch(memory_of, "rayjobs", "prepare", f"{folder}/train.yaml", every=1)
        return corpus.stat().st_size / 1e6 / samples[-1][0], max(memory for _, memory in samples)


def rows() -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        small, large, file = Path(folder, "small.txt"), Path(folder, "large.txt"), f"{folder}/tokenizer.json"
        write_corpus(small, CORPUS_MB // 10)
        write_corpus(large, CORPUS_MB)
        with large.open() as text:
            lines = text.read(BARE_MB * 10**6).splitlines()
        train_tokenizer(lines).save(file)
        tokenizer = Tokenizer.from_file(file)
        bare = max(_rate(tokenizer.encode_batch_fast, lines, batch) for batch in BARE_BATCHES)
        bare_words, cores = _bare_words(lines), usable_cores()
        (_, small_peak), (rate, peak) = (_prepare(corpus, tokenizer=file) for corpus in (small, large))
        word_rate, _ = _prepare(large)
    name = f"prepare {CORPUS_MB:,} MB"
    return [
        Row(f"{name}, BPE", "MB/s", rate, bare, f"the bare tokeniser on {cores} cores"),
        Row(f"{name}, BPE: peak memory", "MB", peak, small_peak, f"{CORPUS_MB // 10:,} MB of text"),
        Row(f"{name}, words", "MB/s", word_rate, bare_words * cores, f"{cores} times a bare count and look-up"),
    ]
