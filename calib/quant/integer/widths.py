"""Mixed precision: rank the tensors by how much 16 bits would gain, for what they cost.

A tensor is widened by widening the operations that write and read it. Its neighbours then cost less, since they share
those operations, so wide tensors gather in runs with few conversions between them.
"""

import heapq
import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from calib.quant.integer import encodings
from calib.quant.integer.operations import IntegerOperation, analyze
from calib.quant.plan import Pin, Pins, QuantPlan, Relief
from calib.quant.sensitivity.flow import WHITE

ALL_LAYERS = 30.0
"""The dB that would be worth running every layer in 16 bits."""
ALL_OTHERS = 3.0
"""Likewise for every operation without weights, and for converting every tensor once."""
ALL_WEIGHTS = 30.0
"""Likewise for storing every table in 16 bits, as a share of all weights."""
BUDGET, PAST_BUDGET = 0.2, 4.0
"""Once this share of the layers' work has 16 bits, more costs so many times as much."""
SEARCH_LIMIT = 0.25
"""A search, unless it has a goal to meet, gives 16 bits to no more than this share of the layers' work."""
ERROR_COST = 260.0
"""What an error as large as the output would cost. At 20 dB, a gain of 1 dB is then worth a cost of 3; at 30 dB, 1."""
_FREE = 1e-6


def choose(plan: QuantPlan) -> Pins:
    """As many of the best widenings as are worth their cost."""
    best = _Ranking(plan).ranked("as the most sensitive", np.inf) if plan.config.mixed else []
    costs = np.cumsum([0.0, *(each.cost for each in best)])
    left = (
        sum(plan.layers[each].weight_harm for each in plan.with_mode("integer"))
        + np.cumsum([0.0, *(each.harm for each in reversed(best))])[::-1]
    )
    count = np.argmin(costs + ERROR_COST * np.sqrt(left))
    return Pins(wide={name: why for each in best[:count] for name, why in each.pins.wide.items()})


def ranked(plan: QuantPlan, reason: str) -> list[Relief]:
    """Best first. Each one's cost is what it adds to those before it."""
    return _Ranking(plan).ranked(reason, SEARCH_LIMIT) if plan.config.mixed else []


def for_redraft(plan: QuantPlan) -> Pins:
    """Pin the recorded tensors that are wide on both sides of smoothing's seams, which they then do not need."""
    narrow = {
        plan.profiles[n].observed.source for n in plan.encodings if n in plan.profiles and n not in plan.pins.wide
    }
    sources = {plan.profiles[n].observed.source: why for n, why in plan.pins.wide.items() if n in plan.profiles}
    return Pins({source: Pin(plan.target.wide, why) for source, why in sources.items() if source not in narrow})


class _Ranking:
    def __init__(self, plan: QuantPlan) -> None:
        self.plan, self.found = plan, analyze(plan)
        found, roundings = self.found, self.found.roundings
        self.wide = encodings.wide_operations(plan, found)
        sizes = {name: plan.profiles[name].observed.size if name in plan.profiles else 0.0 for name in roundings}
        total = sum(sizes.values()) or 1.0
        self.conversion_costs = {name: ALL_OTHERS * size / total for name, size in sizes.items()}
        self.all_work = sum(map(plan.work, plan.layers)) or 1.0
        self.all_weights = sum({layer.weight_name: layer.weight.size for layer in plan.layers}.values()) or 1
        self.touching = {name: found.touching(name) for name in roundings}
        self.tensors = {
            operation: {found.grids[name] for name in (*operation.inputs.values(), *operation.outputs)}
            for operation in found.operations
        }

    def ranked(self, reason: str, limit: float) -> list[Relief]:
        """Those that come after `limit` of the work was passed cost more than any gain is worth."""
        plan = self.plan
        options = {
            name: operations
            for name, operations in self.touching.items()
            if not self.wide.issuperset(operations) and not any(encodings.is_held(plan, each) for each in operations)
        }
        harms = {name: plan.harms[name] + self._constants_harm(name) for name in options}
        users: dict[IntegerOperation, list[str]] = {}
        for name, operations in options.items():
            for operation in operations:
                users.setdefault(operation, []).append(name)

        queue, latest, order, found = (
            list[tuple[float, int, str, float]](),
            dict[str, int](),
            itertools.count(),
            list[Relief](),
        )

        def offer(names: Iterable[str]) -> None:
            for name in filter(options.__contains__, names):
                cost, latest[name] = max(self._cost(options[name]), _FREE), next(order)
                heapq.heappush(queue, (-harms[name] / cost, latest[name], name, cost))

        offer(options)
        start = spent = self._share(filter(self.wide.__contains__, self.found.operations))
        while queue:
            _, version, name, cost = heapq.heappop(queue)
            if version == latest[name]:
                added = [each for each in options.pop(name) if each not in self.wide]
                before, spent = spent, spent + self._share(added)
                cost += ALL_LAYERS * (PAST_BUDGET - 1) * max(spent - max(before, BUDGET), 0)
                found.append(
                    Relief(Pins(wide={name: reason}), harms[name], np.inf if spent > max(limit, start) else cost)
                )
                self.wide.update(added)
                near = (each for op in added for tensor in sorted(self.tensors[op]) for each in self.touching[tensor])
                offer(dict.fromkeys(name for each in near for name in users.get(each, ())))
        return found

    def _cost(self, operations: Sequence[IntegerOperation]) -> float:
        """Of widening these operations too, with the conversions that this adds or saves."""
        added = [each for each in dict.fromkeys(operations) if each not in self.wide]
        cost = sum(map(self._own_cost, added))
        for name in sorted({name for each in added for name in self.tensors[each]}):
            before = {each in self.wide for each in self.touching[name]}
            after = {each in self.wide or each in added for each in self.touching[name]}
            cost += (len(after) - len(before)) * self.conversion_costs[name]
        return cost

    def _own_cost(self, operation: IntegerOperation) -> float:
        layer, cost = operation.layer, max(self.conversion_costs[name] for name in self.tensors[operation])
        if layer and layer.kind == "table":
            return cost + ALL_WEIGHTS * layer.weight.size / self.all_weights
        return cost + ALL_LAYERS * self._share([operation])

    def _share(self, operations: Iterable[IntegerOperation]) -> float:
        """Of all layers' work."""
        return sum(self.plan.work(each.layer) for each in operations if each.layer) / self.all_work

    def _constants_harm(self, name: str) -> float:
        """Of rounding the constants of the operation that gives a tensor, which has them at its own width."""
        plan, source = self.plan, self.found.roundings[name].source
        if not source or source in self.wide or source.node.operator not in ("Mul", "Div") or name not in plan.profiles:
            return 0.0
        profile, harm = plan.profiles[name], 0.0
        for constant in source.constants.values():
            values = np.nan_to_num(plan.graph.constants[constant].load()).ravel().astype(np.float64)
            # A small factor has the same step as the largest, and so a large relative error.
            relative = (np.square(np.ptp(np.append(values, 0)) / 255) / 12 / (np.square(values) + 1e-300)).clip(max=1)
            shares = relative if len(values) == len(profile.channels) else relative.mean()
            harm += float((profile.gain[WHITE] * profile.channels.power * shares).sum()) * (len(values) > 1)
        return harm
