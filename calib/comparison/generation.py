"""The feeds with which a language model that has a key/value cache reads a prompt, and then gives a token."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from calib.core.dataset import Feed


def cache_inputs(feed: Feed, outputs: Mapping[str, Any]) -> dict[str, str]:
    """For each input of an empty key/value cache, the output that fills it. Their names differ in one word."""

    def rest(name: str) -> str:
        return re.sub(r"past|present|key_values?|[._]", "", name)

    presents = {rest(name): name for name in outputs if "present" in name}
    empty = (name for name, value in feed.items() if "past" in name and getattr(value, "size", None) == 0)
    return {name: presents[rest(name)] for name in empty if rest(name) in presents}


def next_step(feed: Feed, outputs: Mapping[str, Any], tokens: str) -> Feed:
    """The feed for one token more, after `feed` gave `outputs`. `tokens` names the input that holds the text."""
    step = feed | {name: outputs[output] for name, output in cache_inputs(feed, outputs).items()}
    for name, value in feed.items():
        if name == "use_cache_branch":
            step[name] = np.ones_like(value)
        elif getattr(value, "shape", ())[-1:] == feed[tokens].shape[-1:] and value.ndim <= 2:
            last = value[..., -1:]
            if "mask" in name:
                step[name] = np.concatenate([value, np.ones_like(last)], axis=-1)
            else:
                step[name] = np.ascontiguousarray(last + 1 if "position" in name else last)
    return step
