"""The protocol through which the executor shows tensors."""

from typing import Any, Protocol

from numpy.typing import NDArray

from calib.core.keys import Key


class Hook(Protocol):
    """Sees every float tensor of every sample. Calls come one at a time, in sample order."""

    def begin_sample(self, index: int) -> None:
        """The sample at `index` in its dataset is about to run."""

    def tensor(self, key: Key, name: str, array: NDArray[Any]) -> None:
        """A tensor took a value. `array` is read-only and valid during the call.

        A loop's body gives a call for each iteration, and a sequence one for each element. Types that NumPy lacks,
        such as bfloat16, arrive as float32.
        """

    def end_sample(self, index: int) -> None:
        """Every tensor of the sample has been shown."""
