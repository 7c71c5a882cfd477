"""Write a network as an ONNX file that is known to load."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import onnx

from calib.exec.run.runtime import Runtime
from calib.io import kinds, outputs
from calib.quant import running
from calib.quant.network import Network

MOST_INLINE_BYTES = onnx.checker.MAXIMUM_PROTOBUF - (64 << 20)
"""Beyond this, the weights go to a file of their own."""
_ALIGNMENT = 1 << 16
"""At which every system can map a weight straight from its file."""


def save(network: Network, out: Path, inputs: Sequence[Path], runtime: Runtime) -> list[Path]:
    """Give the files that were written. If anything fails, those that were there stay."""
    proto, large = network.skeleton()
    proto.producer_name = "calib"
    apart = proto.ByteSize() + sum(array.nbytes for array in large.values()) > MOST_INLINE_BYTES
    files = [out, out.with_name(f"{out.name}.data")] if apart else [out]
    with outputs.staging(out, kinds.QUANTIZED_MODEL, inputs) as staged:
        folder = staged.parent
        for tensor in (tensor for tensor in proto.graph.initializer if tensor.name in large):
            content = large[tensor.name].tobytes()
            tensor.ClearField("external_data")
            if apart:
                with (folder / files[1].name).open("ab") as stream:
                    stream.write(bytes(-stream.tell() % _ALIGNMENT))
                    for key, value in (
                        ("location", files[1].name),
                        ("offset", stream.tell()),
                        ("length", len(content)),
                    ):
                        tensor.external_data.add(key=key, value=str(value))
                    stream.write(content)
            else:
                tensor.ClearField("data_location")
                tensor.raw_data = content
        (folder / out.name).write_bytes(proto.SerializeToString())
        running.load(folder / out.name, running.options(replace(runtime, threads=1)), runtime, network)
    return files
