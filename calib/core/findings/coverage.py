"""Parts of a model that the data did not exercise."""

import numpy as np

from calib.core.catalog import SubgraphInfo, TensorInfo
from calib.core.dump import Dump, Tensor
from calib.core.findings.finding import EXAMPLES, Finding, counted, example, is_fed
from calib.core.places import Places


def random(dump: Dump) -> Finding | None:
    """Samples that were made up."""
    if not dump.random:
        return None
    summary = "This dump holds random data, so its ranges are good for a smoke test only."
    return Finding("random", "warning", summary, "Record real samples before you quantize.")


def unused(dump: Dump) -> Finding | None:
    """Branches, loop bodies and models that never ran, and so leave tensors without a range."""
    places = Places(dump)
    blind: dict[SubgraphInfo, list[TensorInfo]] = {}
    for row in np.flatnonzero(np.isnan(dump.totals.extremes[:, 0])).tolist():
        info = dump.catalog.tensors[row]
        if not info.constant and (graph := places.idle_around(info.key)):
            blind.setdefault(graph, []).append(info)
    if not blind or not len(dump.samples):
        return None
    examples = [
        example(held[0], f"in {places.name(graph)}, which holds {counted(len(held), 'tensor')}")
        for graph, held in sorted(blind.items(), key=lambda item: -len(item[1]))[:EXAMPLES]
    ]
    tensors = counted(sum(map(len, blind.values())), "tensor")
    summary = f"{counted(len(blind), 'branch')} never ran, which leaves {tensors} without a range."
    advice = "Add samples that take every branch that production takes."
    return Finding("unused", "warning", summary, advice, tuple(examples))


def unvarying(dump: Dump) -> Finding | None:
    """Inputs that are the same in every sample, unless the user fixed them or they are masks."""
    samples = len(dump.samples)
    if samples < 2:
        return None
    repeated = (dump.samples.digest == dump.samples.digest[0]).all()
    fixed = set(dump.options.get("set", ())) - set(dump.options.get("carry", {}).values())
    ran = {graph.model for graph, count in zip(dump.catalog.subgraphs, dump.totals.executions, strict=True) if count}
    examples = [
        example(info, detail)
        for row, info in enumerate(dump.catalog.tensors)
        if is_fed(info) and info.key.model in ran
        if not (info.constant or info.mask_role or info.name in fixed) and (detail := _sameness(Tensor(dump, row)))
    ]
    if repeated:
        summary = f"The inputs never vary: all {samples:,} samples are the same."
        advice = "Check that the data source moves on to the next sample."
    elif examples:
        summary = f"{counted(len(examples), 'input')} never varied over {samples:,} samples."
        advice = "If it is a state, feed it with --carry OUTPUT=INPUT. If it is meant to be fixed, give it with --set."
    else:
        return None
    return Finding("unvarying", "warning", summary, advice, tuple(examples[:EXAMPLES]))


def _sameness(tensor: Tensor) -> str:
    if tensor.min is None:
        return ""  # A key/value cache is empty in every sample, as it should be.
    if tensor.min == tensor.max:
        return f"always {tensor.min:g}"
    # Equal extremes prove nothing, as images saturate. But one array fed n times fills each bin a multiple of n
    # times. One-hot rows do too, in two bins.
    counts, samples = tensor.dump.totals.histograms[tensor.row].counts, len(tensor.dump.samples)
    if len(counts) > 2 and not (counts % samples).any() and (tensor.per_sample == (tensor.min, tensor.max)).all():
        return "the same values in every sample"
    return ""
