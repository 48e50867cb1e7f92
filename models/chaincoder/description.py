"""A problem's statement: as words, or as the pooled states of a frozen Hugging Face encoder."""

import re
from functools import cache
from typing import Any

import numpy as np
import torch

from rayjobs.models.layers.hub import loading


def spaced(question: str) -> str:
    """With spaces around punctuation, so that `7.` holds the word `7`."""
    return " ".join(re.findall(r"\w+|\S", question))


def _pretrained(auto: str, name: str) -> Any:
    with loading("task.description.model", name) as transformers:
        return getattr(transformers, auto).from_pretrained(name, trust_remote_code=False)


def feature_size(name: str) -> int:
    return int(_pretrained("AutoConfig", name).hidden_size)


@cache
def _encoder(name: str) -> tuple[Any, Any]:
    with torch.random.fork_rng(devices=[]):  # loading draws initial weights
        return _pretrained("AutoTokenizer", name), _pretrained("AutoModel", name).float().eval()


@torch.no_grad()
def pooled(question: str, name: str, max_tokens: int) -> tuple[np.ndarray, bool]:
    """First, last, max and min over the statement's states, [4, features], and whether it was cut.

    Statements go through one at a time, so there is no padding to leave out, and none depends on its neighbours.
    """
    tokenizer, model = _encoder(name)
    limit = min(max_tokens, tokenizer.model_max_length, getattr(model.config, "max_position_embeddings", max_tokens))
    ids = tokenizer(question, truncation=True, max_length=limit, return_tensors="pt")["input_ids"]
    states = model(input_ids=ids).last_hidden_state[0]
    whole = tokenizer(question, verbose=False)["input_ids"]
    return torch.stack([states[0], states[-1], states.amax(0), states.amin(0)]).numpy(), len(whole) > limit
