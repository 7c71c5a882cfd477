"""For `calib.quantize(save_plan=...)`: the two files that hand a whole plan to another toolchain."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from calib.core.errors import CalibError
from calib.io import kinds, outputs
from calib.io.exports import FORMATS, aimet
from calib.quant.config import Config
from calib.quant.emit import guard, save, whole_plan
from calib.quant.job import Job


@dataclass(frozen=True)
class PlanFiles:
    """A float model, and its AIMET encodings beside it."""

    model: Path
    version: str
    force: bool

    @property
    def encodings(self) -> Path:
        """Under the name that AIMET itself would give them."""
        return self.model.with_name(f"{self.model.name.removesuffix('.onnx')}.encodings")

    def check(self, config: Config, inputs: Collection[Path], others: Collection[Path]) -> None:
        """Refuse, before any long work, what cannot be written. `others` are the run's other outputs."""
        if not config.target.all_integer:
            raise CalibError(
                "--save-plan is for a target on which every operator runs in integers: --target qnn or npu"
            )
        if {self.model.resolve(), self.encodings.resolve()} & {path.resolve() for path in others}:
            raise CalibError("--save-plan needs a file of its own")
        aimet.check_version(self.version)
        outputs.check(self.model, kinds.QUANTIZED_MODEL, inputs, force=self.force)
        outputs.check(self.encodings, FORMATS["aimet"].kind, inputs, force=self.force)

    def write(self, job: Job, inputs: Collection[Path]) -> str:
        """Write a finished job's plan, and give a sentence that says so."""
        graph, activations, parameters = whole_plan.emit(job.plan)
        guard.guard(graph, job.prepared.decided)
        with outputs.staging(self.model, kinds.QUANTIZED_MODEL, inputs, force=self.force) as staged:
            save.save(graph, staged, {})
            aimet.write_encodings(self.encodings, activations, parameters, self.version)
        return f"For other toolchains, wrote the float model {self.model} and its encodings {self.encodings}."
