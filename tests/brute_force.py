"""Quantization errors from raw values, and the best range by trying them all."""

import numpy as np


def encode(low, high, bits=8, symmetric=False):
    """The scale, and the lowest and the highest level, as ONNX Runtime's quantizer derives them from a range."""
    low, high = min(low, 0), max(high, 0)
    if symmetric:
        top = 2 ** (bits - 1) - 1
        return max(-low, high) / top, -top, top
    scale = (high - low) / (2**bits - 1)
    return scale, round(low / scale), round(low / scale) + 2**bits - 1


def error(values, low, high, bits=8, symmetric=False):
    """The mean squared error of quantizing to a range."""
    scale, bottom, top = encode(low, high, bits, symmetric)
    values = np.asarray(values, np.float64)
    return float(np.mean((np.rint(values / scale).clip(bottom, top) * scale - values) ** 2))


def least_error(values, bits=8, symmetric=False, scales=200):
    """The least mean squared error over `scales` scales, each with every zero point."""
    ordered = np.sort(values, axis=None).astype(np.float64)
    sums = [np.append(0, np.cumsum(ordered**power)) for power in (1, 2)]
    steps = 2**bits - 1 - symmetric
    widest = encode(ordered[0], ordered[-1], bits, symmetric)[0]
    levels, best = np.arange(-steps, steps + 1), np.inf

    def errors(starts, stops, targets):
        first, second = (total[stops] - total[starts] for total in sums)
        return second - 2 * targets * first + targets**2 * (stops - starts)

    for scale in widest * np.append(np.linspace(1, 0.02, scales), np.geomspace(0.02, 1e-4, 20)):
        targets = levels * scale
        starts, stops = (np.searchsorted(ordered, targets + half) for half in (-scale / 2, scale / 2))
        rounded = np.append(0, np.cumsum(errors(starts, stops, targets)))
        under, over = errors(0, starts, targets), errors(stops, len(ordered), targets)
        bottoms = np.array([steps // 2]) if symmetric else np.arange(steps + 1)
        totals = under[bottoms] + rounded[bottoms + steps + 1] - rounded[bottoms] + over[bottoms + steps]
        best = min(best, totals.min())
    return best / len(ordered)


class Keep:
    """A hook that keeps the values of some tensors, or of all."""

    def __init__(self, names=None):
        self.names, self.arrays = names, {}

    def begin_sample(self, index):
        pass

    def tensor(self, key, name, array):
        if self.names is None or name in self.names:
            self.arrays.setdefault(name, []).append(array.ravel().copy())

    def end_sample(self, index):
        pass

    def values(self, name):
        return np.concatenate(self.arrays[name])
