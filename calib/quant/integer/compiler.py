"""Have a vendor's compiler check a finished model, where it is installed."""

from dataclasses import replace
from pathlib import Path

from calib.core.errors import CalibError
from calib.core.findings.finding import listed
from calib.exec.run import providers
from calib.exec.run.providers import CPU, ChosenProvider
from calib.exec.run.runtime import Runtime
from calib.quant.targets.target import Target

_NAMED = 5


def check(path: Path, target: Target, runtime: Runtime) -> str:
    """A sentence on whether the compiler takes every operation, which names those that it does not."""
    try:
        provider = providers.choose(target.compiler)
    except CalibError:
        return f"No compiler has checked it. To have that done: pip install 'onnx-calib[{target.compiler}]'"
    provider = next((each for each in runtime.providers if each.name == provider.name), provider)
    runtime = replace(runtime, providers=(provider, ChosenProvider(CPU)), threads=1)
    options = runtime.options(path.parent)
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    parts = runtime.start(path, options, f"the quantized model for {target.title}").get_provider_graph_assignment_info()
    left = [node for part in parts if part.ep_name == CPU for node in part.get_nodes()]
    if not left:
        return f"The compiler for {target.title} takes all of it."
    refused = [node for node in left if node.op_type not in ("QuantizeLinear", "DequantizeLinear")] or left
    names = [f"{node.op_type} {node.name}".strip() for node in refused]
    named = listed(names[:_NAMED], len(names))
    return f"The compiler for {target.title} refuses these operations, which will run on the CPU: {named}."
