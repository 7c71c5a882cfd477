"""Parts of a model that the data did not exercise."""

import numpy as np

from calib.core.dump import Dump, Tensor
from calib.core.findings.finding import EXAMPLES, Finding, counted, example, is_fed


def random(dump: Dump) -> Finding | None:
    """Samples that were made up."""
    if not dump.random:
        return None
    summary = "This dump holds random data, so its ranges are good for a smoke test only."
    return Finding("random", "warning", summary, "Record real samples before you quantize.")


def unused(dump: Dump) -> Finding | None:
    """Branches, loop bodies and models that never ran, and so leave tensors without a range."""
    catalog = dump.catalog
    runs = zip(catalog.subgraphs, dump.totals.executions.tolist(), strict=True)
    idle = {(graph.model, graph.subgraph): graph for graph, count in runs if not count}
    blind: dict[tuple[int, int], list[int]] = {}
    for row in np.flatnonzero(np.isnan(dump.totals.extremes[:, 0])).tolist():
        info = catalog.tensors[row]
        graph = idle.get((info.key.model, info.key.subgraph))
        if graph and not info.constant:
            while (graph.model, graph.parent) in idle:
                graph = idle[graph.model, graph.parent]
            blind.setdefault((graph.model, graph.subgraph), []).append(row)
    if not blind or not len(dump.samples):
        return None
    examples = []
    for where, rows in sorted(blind.items(), key=lambda item: -len(item[1]))[:EXAMPLES]:
        graph = idle[where]
        place = f"the {graph.role} of ops{[graph.model, graph.parent, graph.operation]}"
        place = f"the model {catalog.models[graph.model].name}" if graph.role == "main" else place
        examples.append(example(catalog.tensors[rows[0]], f"in {place}, which holds {counted(len(rows), 'tensor')}"))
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
        return "" if tensor.nan_count or tensor.inf_count else "always empty"
    if tensor.min == tensor.max:
        return f"always {tensor.min:g}"
    # Equal extremes prove nothing, as images saturate. But one array fed n times fills each bin a multiple of n
    # times. One-hot rows do too, in two bins.
    counts, samples = tensor.dump.totals.histograms[tensor.row].counts, len(tensor.dump.samples)
    if len(counts) > 2 and not (counts % samples).any() and (tensor.per_sample == (tensor.min, tensor.max)).all():
        return "the same values in every sample"
    return ""
