"""Make a model exact on silence, where the dump shows that silence is common.

An input of zeros always gives the same activations, so its rounding errors repeat in every such sample and never
average out. It is also the one sample that can be rebuilt from a dump.
"""

import math
from contextlib import suppress
from dataclasses import replace

import numpy as np

from calib.core.dataset import Feed
from calib.core.errors import CalibError
from calib.exec.run.runtime import Runtime
from calib.exec.run.state import State
from calib.quant import fitting
from calib.quant.drafting import Draft
from calib.quant.trials import Trial

COMMON = 0.02
"""The share of the samples that must be silent."""


def fitted(draft: Draft, state: State, runtime: Runtime) -> Draft:
    """The draft, with its biases corrected for silence if that applies."""
    feed = _silence(draft, state) if draft.levelled else None
    if feed:
        with suppress(CalibError):  # The dump holds sizes but no shapes, so the model may refuse this one.
            return replace(draft, fits=fitting.fit(draft, Trial([feed], [], state, runtime, None)))
    return draft


def _silence(draft: Draft, state: State) -> Feed | None:
    feed = {}
    for spec in (spec for spec in state.inputs if spec.required):
        known = draft.subject.observed.get(spec.name)
        if not known or not spec.shape or np.mean(~known.tensors[0].per_sample.any(axis=1)) < COMMON:
            return None
        shape = [size if isinstance(size, int) else 1 for size in spec.shape]
        if open_axes := [axis for axis, size in enumerate(spec.shape) if not isinstance(size, int)]:
            shape[open_axes[-1]] = round(known.size / math.prod(shape))
        feed[spec.name] = np.zeros(shape, spec.dtype)
    return feed
