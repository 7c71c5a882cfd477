"""Where a tensor lies among a model's branches, loops and functions, in words."""

from calib.core.catalog import SubgraphInfo
from calib.core.dump import Dump
from calib.core.keys import Key


class Places:
    """A dump's subgraphs, by the keys of the tensors in them."""

    def __init__(self, dump: Dump) -> None:
        self._models = dump.catalog.models
        self._graphs = {(graph.model, graph.subgraph): graph for graph in dump.catalog.subgraphs}
        self._runs = dict(zip(self._graphs, dump.totals.executions.tolist(), strict=True))

    def runs(self, key: Key) -> int:
        """How often the subgraph that holds a tensor ran."""
        return int(self._runs[key.model, key.subgraph])

    def around(self, key: Key) -> list[SubgraphInfo]:
        """The subgraph that holds a tensor, then the one that holds that, and so on to the main graph."""
        graphs = [self._graphs[key.model, key.subgraph]]
        while outer := self._graphs.get((key.model, graphs[-1].parent)):
            graphs.append(outer)
        return graphs

    def idle_around(self, key: Key) -> SubgraphInfo | None:
        """The outermost subgraph around a tensor that never ran, if there is one."""
        idle = [graph for graph in self.around(key) if not self._runs[graph.model, graph.subgraph]]
        return idle[-1] if idle and not self.runs(key) else None

    def name(self, graph: SubgraphInfo) -> str:
        """Such as "the else_branch of ops[0, 0, 4]"."""
        if graph.role == "main":
            return f"the model {self._models[graph.model].name}"
        if graph.operation < 0:  # ONE's files do not say which operation owns a subgraph.
            return f"subgraph {graph.subgraph}"
        owner = Key("ops", graph.model, graph.parent, graph.operation)
        return (
            f"the function {graph.name} called by {owner}"
            if graph.role == "function"
            else f"the {graph.role} of {owner}"
        )

    def describe(self, key: Key) -> str:
        """A sentence on where a tensor lies and how often that ran. Empty for the main graph of the only model."""
        names = [self.name(graph) for graph in self.around(key) if graph.role != "main" or len(self._models) > 1]
        if not names:
            return ""
        runs = self.runs(key)
        often = "never ran" if not runs else "ran once" if runs == 1 else f"ran {runs:,} times"
        return f"In {' in '.join(names)}; it {often}."
