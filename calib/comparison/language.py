"""KL divergence and perplexity, for a language model's logits."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from calib.core.metrics import Rows, divergence


class TokenMeter:
    """Running sums over tokens. `generates` says that the model is known to predict the next one."""

    def __init__(self, generates: bool) -> None:
        self._generates = generates
        self._rows = self._predictions = self._echoes = 0
        self._kl, self._losses = 0.0, np.zeros(2)

    def add(self, wanted: Rows, actual: Rows, choices: NDArray[np.intp], text: Any, real: Rows | None) -> None:
        """Count a row of logits for each token of `text` that is `real`. `choices` are the float model's likeliest."""
        kl, normalizers = divergence(wanted, actual)
        self._kl, self._rows = self._kl + kl, self._rows + len(wanted)
        tokens = np.atleast_2d(text)
        real = np.ones(tokens.shape, bool) if real is None else real
        if tokens.ndim != 2 or real.shape != tokens.shape or np.count_nonzero(real) != len(wanted):
            return
        texts, tokens = np.nonzero(real)[0], tokens[real].astype(np.intp)
        followed = np.flatnonzero((texts[:-1] == texts[1:]) & (tokens[1:] < wanted.shape[1]))
        for model, logits in enumerate((wanted, actual)):
            self._losses[model] += np.sum(normalizers[model, followed] - logits[followed, tokens[followed + 1]])
        self._predictions += len(followed)
        self._echoes += int(np.count_nonzero(choices == tokens))

    @property
    def kl(self) -> float | None:
        """The mean for a token, in nats."""
        return self._kl / self._rows if self._rows else None

    @property
    def perplexities(self) -> tuple[float, float] | tuple[None, None]:
        """Of the float model and of the quantized one, on each text's next tokens."""
        # A masked language model gives back the token that it was shown, and predicts no next one.
        if not self._predictions or (not self._generates and 2 * self._echoes >= self._rows):
            return None, None
        with np.errstate(over="ignore"):
            reference, quantized = np.exp(np.nan_to_num(self._losses / self._predictions, nan=np.inf)).tolist()
        return reference, quantized
