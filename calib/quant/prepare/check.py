"""Check, by running both, that raising the opset kept what the model computes."""

from collections.abc import Iterable

import numpy as np

from calib.core.dataset import Feed
from calib.core.errors import CalibError
from calib.exec.run.runtime import Runtime
from calib.quant.graph import proto
from calib.quant.prepare.prepared import Prepared

TOLERANCE = 1e-3
"""The most that an output may differ, as a share of its root mean square. Sums in another order differ far less."""
_SMALL_BYTES = 8 << 20
_SUBTLE = {"Resize", "Upsample", "RoiAlign", "GridSample", "DFT", "GroupNormalization", "Hardmax", "Scatter"}
"""A large model is run only if it holds one of these. Other rewrites move an attribute, or spell out a definition."""


def check_upgrade(prepared: Prepared, feeds: Iterable[Feed], runtime: Runtime) -> None:
    """Compare on the first of `feeds` that the model takes. Operators that were not rewritten need no check."""
    before = prepared.before_upgrade
    if before is None or any(node.random for node in before.nodes()):
        return
    large = sum(constant.nbytes for constant in before.constants.values()) > _SMALL_BYTES
    if large and not any(node.operator in _SUBTLE or (node.captures and not node.bodies) for node in before.nodes()):
        return
    old = proto.open_model(before, runtime, optimize=False)
    for feed in feeds:
        try:
            wanted = old.run(feed)
        except CalibError:
            continue  # Made-up input may have a size or a value that the model refuses.
        del old
        for name, actual in proto.open_model(prepared.graph, runtime, optimize=False).run(feed).items():
            if _differs(wanted[name], actual):
                raise CalibError(
                    f"raising the opset of {before.model.path} from {before.opsets['']} to {prepared.graph.opsets['']} "
                    f"would change its output {name!r}: export it at the later opset, or quantize its weights alone "
                    "with --activations float"
                )
        return


def _differs(wanted: object, actual: object) -> bool:
    if not isinstance(wanted, np.ndarray) or not isinstance(actual, np.ndarray) or wanted.dtype.kind != "f":
        return False  # A class or a count may flip on a near tie, and the floats that it came from are judged.
    if wanted.shape != actual.shape:
        return True
    finite = np.isfinite(wanted)
    signal, noise = (np.linalg.norm(each[finite].astype(np.float64)) for each in (wanted, actual - wanted))
    return not noise <= max(TOLERANCE, 8 * np.finfo(wanted.dtype).eps) * signal
