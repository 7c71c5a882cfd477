"""Find the execution providers that the user names: those built into ONNX Runtime, and plug-ins."""

import importlib
import pkgutil
import platform
import re
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import onnxruntime as ort

from calib.core.errors import CalibError, needs_extra

CPU = "CPUExecutionProvider"
QNN = "QNNExecutionProvider"

Provider = str | tuple[str, Mapping[str, Any]]
"""As users give it: "cuda", "cuda:device_id=1,use_tf32=0" or ("CUDAExecutionProvider", {"device_id": 1})."""

_registering = threading.Lock()


class ChosenProvider(NamedTuple):
    """A provider that is installed, under its full name."""

    name: str
    options: tuple[tuple[str, str], ...] = ()


def choose(provider: Provider) -> ChosenProvider:
    """Find a provider by its full or its short name, and register it if it is a plug-in."""
    asked, options = _parse(provider) if isinstance(provider, str) else provider
    with _registering:
        name = _find(asked) or _register_plugin(asked)
    if name is None:
        raise CalibError(_why_missing(asked))
    if name == QNN and _plugin_devices(name):
        options = _qnn_defaults(options) | dict(options)
    return ChosenProvider(name, tuple((key, str(value)) for key, value in options.items()))


def attach(providers: Sequence[ChosenProvider], options: ort.SessionOptions) -> list[Any] | None:
    """The `providers` argument of a session. It cannot name plug-ins, so with one, all are added to `options`."""
    if not any(_plugin_devices(provider.name) for provider in providers):
        return [(provider.name, dict(provider.options)) for provider in providers]
    for name, own in providers:
        if name != CPU:  # Every session ends with that one.
            options.add_provider_for_devices([d for d in ort.get_ep_devices() if d.ep_name == name], dict(own))
    return None


def _parse(text: str) -> tuple[str, dict[str, str]]:
    name, _, rest = text.partition(":")
    # A value may hold commas, as TensorRT's lists of shapes do.
    pairs = [pair.partition("=") for pair in re.split(r",(?=[\w.]+=)", rest) if rest]
    if not all(key and equals for key, equals, _ in pairs):
        raise CalibError(f"a provider is given as NAME or NAME:KEY=VALUE,KEY=VALUE, not as {text!r}")
    return name, {key: value for key, _, value in pairs}


def _short(name: str) -> str:
    return name.lower().replace("_", "").removesuffix("executionprovider")


def _available() -> list[str]:
    return list(dict.fromkeys([*ort.get_available_providers(), *(device.ep_name for device in ort.get_ep_devices())]))


def _find(asked: str) -> str | None:
    return next((name for name in _available() if _short(name) == _short(asked)), None)


def _plugin_devices(name: str) -> list[Any]:
    return [d for d in ort.get_ep_devices() if d.ep_name == name and "library_path" in d.ep_metadata]


def _register_plugin(asked: str) -> str | None:
    """Plug-ins are packages named onnxruntime_NAME or onnxruntime_ep_NAME, which say where their library is."""
    for package in pkgutil.iter_modules():
        found = re.fullmatch(r"onnxruntime_(?:ep_)?(\w+)", package.name)
        if found and _short(found[1]) == _short(asked):
            module = importlib.import_module(package.name)
            if hasattr(module, "get_ep_name"):
                try:
                    ort.register_execution_provider_library(module.get_ep_name(), module.get_library_path())
                except Exception as error:  # ONNX Runtime's errors have no common base.
                    raise CalibError(f"ONNX Runtime cannot load the plug-in {package.name}: {error}") from error
                if not _plugin_devices(module.get_ep_name()):
                    raise CalibError(f"the plug-in {package.name} finds no device that it can run on")
                return str(module.get_ep_name())
    return None


def _qnn_defaults(given: Mapping[str, Any]) -> dict[str, str]:
    """Run on the NPU, or in its simulator on x86, with the model's first and last Q/DQ nodes there too."""
    with needs_extra("qnn"):
        import onnxruntime_qnn
    defaults = {"offload_graph_io_quantization": "0"}
    if given.keys().isdisjoint({"backend_path", "backend_type"}):
        defaults["backend_path"] = onnxruntime_qnn.get_qnn_htp_path()
    # Unless the simulator is told which chip to be, it refuses 16-bit attention. This one is the Snapdragon X Elite.
    if platform.machine().lower() in ("x86_64", "amd64") and given.keys().isdisjoint({"soc_model", "htp_arch"}):
        defaults |= {"soc_model": "60", "htp_arch": "73"}
    return defaults


def _why_missing(asked: str) -> str:
    from importlib.metadata import packages_distributions

    message = f"there is no provider {asked!r}; those available are {', '.join(_available())}"
    if _short(asked) == _short(QNN):
        return f"{message}. It needs a plug-in: pip install 'onnx-calib[qnn]'"
    # Builds such as onnxruntime-gpu have the same files as onnxruntime, so whichever was installed last is in effect.
    builds = set(packages_distributions().get("onnxruntime", ()))
    others = sorted(builds - {"onnxruntime"})
    if others and "onnxruntime" in builds:
        return f"{message}. onnxruntime, which calib brings in, has overwritten {others[0]}: {_switch_to(others[0])}"
    if not others and _short(asked) in ("cuda", "tensorrt"):
        return f"{message}. It needs onnxruntime-gpu in place of onnxruntime: {_switch_to('onnxruntime-gpu')}"
    return message


def _switch_to(build: str) -> str:
    return f"pip uninstall -y onnxruntime {build} && pip install {build}"
