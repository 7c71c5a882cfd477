"""Tell what an output is, from its graph, its name and the float model's first values."""

import re
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from calib.comparison.traits import OutputTraits
from calib.exec.graph.operators import CONVOLUTIONS, LINEAR, NORMALIZATIONS, POOLS

Kind = Literal[
    "logits",
    "probabilities",
    "language-model logits",
    "scores",
    "boxes",
    "boxes and scores",
    "embedding",
    "image",
    "sound",
    "integers",
    "cache",
    "values",
]
"""Of `probabilities`, each row adds up to 1. `scores` lie between 0 and 1, each on its own, as after a Sigmoid."""

CLASSIFYING: tuple[Kind, ...] = ("logits", "probabilities", "language-model logits")
"""The kinds whose answer is the largest value of a row."""

_NAMES: dict[Kind, str] = {
    "boxes": "box|coord|keypoint|landmark",
    "embedding": "embed|hidden|feature|pooler|pooled|latent",
    "logits": "logit|class",
    "sound": "audio|wav|speech",
}


class OutputForm(NamedTuple):
    """An output's kind, and the axis along which its classes or its features lie."""

    kind: Kind
    axis: int = -1
    maybe_quantities: bool = False
    """Whether nothing rules out that a row holds predicted quantities, which a linear layer gives as it does logits."""


def classify(traits: OutputTraits, values: NDArray[Any]) -> OutputForm:
    """The first rule that fits decides. What fits none is `values`, which is judged by SQNR alone."""
    shape = values.shape
    picture = len(shape) == 4 and min(shape[2:] if shape[1] <= 4 else shape[1:3]) > 4 and min(shape[1::2]) <= 4
    picture_form = OutputForm("image", 1 if picture and shape[1] <= 4 else -1)
    if values.dtype.kind != "f":
        return picture_form if picture and values.dtype == np.uint8 else OutputForm("integers")
    channels_first = len(shape) > 3 and not traits.ends & LINEAR  # As convolutions have them.
    axis = picture_form.axis if picture else 1 if channels_first else -1
    width = shape[axis] if shape else 1
    linear = bool(traits.ends) and traits.ends <= LINEAR
    named = next((kind for kind, words in _NAMES.items() if re.search(words, traits.name.lower())), None)
    bounded = bool(values.size and values.min() >= 0 and values.max() <= 1)
    squashed = bool(traits.ends & {"Sigmoid", "Softmax"})

    # A head may be padded to a round size, a little past the vocabulary.
    over_tokens = traits.vocabulary <= width <= 1.05 * traits.vocabulary and named != "embedding"
    if len(shape) in (2, 3) and ((linear and over_tokens) or (named == "logits" and (over_tokens or traits.generates))):
        return OutputForm("language-model logits")
    if bounded and (summing := _axis_that_sums_to_one(values)) is not None:
        return OutputForm("probabilities", summing)
    if traits.joined and squashed and len(shape) in (2, 3) and (not bounded or len(traits.ends) > 1):
        return OutputForm("boxes and scores")
    if named == "boxes" or (len(shape) == 3 and width == 4 and named is None and not linear):
        return OutputForm("boxes")
    if bounded and squashed and not (picture and shape[picture_form.axis] == 3):
        return OutputForm("scores")
    if width > 1 and (named == "logits" or traits.feeds_softmax or traits.ends == {"LogSoftmax"}):
        return OutputForm("logits", axis)
    if named == "embedding":
        return OutputForm("embedding")
    if picture:
        return picture_form
    one_track = len(shape) in (1, 2, 3) and shape[-1] >= 256 and (len(shape) < 3 or shape[1] <= 2)
    synthesized = bool(traits.ends) and traits.ends <= CONVOLUTIONS | {"Tanh", "Clip"}
    # A vector of classes or features has the shape of a track too, but no more than a few thousand values.
    if one_track and (named == "sound" or (synthesized and (len(shape) == 3 or shape[-1] > 4096))):
        return OutputForm("sound")
    one_vector = len(shape) in (2, 3) or (len(shape) == 4 and shape[2:] == (1, 1))
    if one_vector and (_is_round(width) or traits.ends & NORMALIZATIONS or _has_unit_rows(values)):
        return OutputForm("embedding")
    if one_vector and width > 1 and not traits.joined and width != 4 and (linear or _pooled(traits, shape)):
        return OutputForm("logits", axis, maybe_quantities=True)
    return OutputForm("values", maybe_quantities=True)


def _is_round(width: int) -> bool:
    """Designers pick a multiple of 64 for a number of features. A number of classes is whatever the task has."""
    return width > 0 and width % 64 == 0


def _has_unit_rows(values: NDArray[Any]) -> bool:
    return values.shape[-1] > 4 and np.allclose(np.linalg.norm(values.astype(np.float64), axis=-1), 1, atol=2e-3)


def _pooled(traits: OutputTraits, shape: tuple[int, ...]) -> bool:
    """Whether a classifier made of convolutions alone could have given it."""
    return len(shape) != 3 and bool(traits.ends) and traits.ends <= POOLS | CONVOLUTIONS


def _axis_that_sums_to_one(values: NDArray[Any]) -> int | None:
    for axis in (-1, 1)[: values.ndim]:
        if values.shape[axis] > 1 and np.allclose(values.sum(axis=axis, dtype=np.float64), 1, atol=2e-3, rtol=0):
            return axis
    return None
