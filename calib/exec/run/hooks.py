"""The observer that calls users' hooks."""

from collections.abc import Sequence
from typing import Any

from calib.core.hook import Hook
from calib.exec.plan.schedule import Taps
from calib.exec.run.execution_plan import ExecutionPlan
from calib.exec.run.program import Observer, Program, tapped_arrays


class HookCaller:
    """Shows every tensor to hooks, after `recording` if there is one. The plan must have no shortcuts."""

    def __init__(self, plan: ExecutionPlan, hooks: Sequence[Hook], recording: Observer | None = None) -> None:
        self.hooks, self.recording = hooks, recording
        self._tensors = [[plan.catalog.tensors[row] for row in rows] for rows in plan.tap_rows]
        self._constants: dict[Program, list[tuple[Taps, list[Any]]]] = {}

    def enter(self, program: Program) -> None:
        if self.recording:
            self.recording.enter(program)
        if program not in self._constants:
            self._constants[program] = list(program.constant_values())
        for taps, values in self._constants[program]:
            self._show(taps, values)

    def observe(self, taps: Taps, values: Sequence[Any]) -> None:
        if self.recording:
            self.recording.observe(taps, values)
        self._show(taps, values)

    def _show(self, taps: Taps, values: Sequence[Any]) -> None:
        for position, array in tapped_arrays(taps, values):
            view = array.view()
            view.flags.writeable = False
            for tensor in self._tensors[taps.numbers[position]]:
                for hook in self.hooks:
                    hook.tensor(tensor.key, tensor.name, view)
