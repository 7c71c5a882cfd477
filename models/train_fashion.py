"""Train the example CNN on Fashion-MNIST, and write fashion.onnx and fashion-samples.npz beside this file."""

import argparse
import gzip
import os
from collections import OrderedDict
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnx
import onnxruntime
import torch
from numpy.typing import NDArray
from onnx import helper, numpy_helper
from torch import nn

HERE = Path(__file__).resolve().parent
EPOCHS = 4
BATCH = 128
SAMPLES = 256


def read_split(folder: Path, split: str) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    """Read the images, scaled to [0, 1], and the labels of the split "train" or "t10k"."""

    def payload(kind: str, header_size: int) -> NDArray[np.uint8]:
        return np.frombuffer(gzip.decompress((folder / f"{split}-{kind}-ubyte.gz").read_bytes()), np.uint8)[
            header_size:
        ]

    images = payload("images-idx3", 16).reshape(-1, 1, 28, 28)
    return (images / 255).astype(np.float32), payload("labels-idx1", 8).astype(np.int64)


def network() -> nn.Sequential:
    """Three convolution blocks and two dense layers. The layers' names become the ONNX names."""
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    for block, (before, after) in enumerate([(1, 16), (16, 32), (32, 64)], 1):
        layers[f"conv{block}"] = nn.Conv2d(before, after, 3, padding=1, bias=False)
        layers[f"bn{block}"] = nn.BatchNorm2d(after)
        layers[f"relu{block}"] = nn.ReLU()
        layers[f"pool{block}"] = nn.MaxPool2d(2)
    layers.update(flatten=nn.Flatten(), fc1=nn.Linear(64 * 3 * 3, 64), relu4=nn.ReLU(), fc2=nn.Linear(64, 10))
    return nn.Sequential(layers)


def train(net: nn.Sequential, images: torch.Tensor, labels: torch.Tensor) -> None:
    """Fit `net` in place."""
    steps = EPOCHS * -(-len(images) // BATCH)
    optimizer = torch.optim.AdamW(net.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=5e-3, total_steps=steps)
    for epoch in range(1, EPOCHS + 1):
        losses = []
        for rows in torch.randperm(len(images)).split(BATCH):
            loss = nn.functional.cross_entropy(net(images[rows]), labels[rows])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            losses.append(loss.item())
        print(f"epoch {epoch}: loss {np.mean(losses):.3f}", flush=True)


def to_onnx(net: nn.Sequential) -> onnx.ModelProto:
    """Write one node for each layer. PyTorch's exporter would invent names and embed source paths."""
    operators: dict[type[nn.Module], tuple[str, list[str], dict[str, int | list[int]]]] = {
        nn.Conv2d: ("Conv", ["weight"], {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1]}),
        nn.BatchNorm2d: ("BatchNormalization", ["weight", "bias", "running_mean", "running_var"], {}),
        nn.ReLU: ("Relu", [], {}),
        nn.MaxPool2d: ("MaxPool", [], {"kernel_shape": [2, 2], "strides": [2, 2]}),
        nn.Flatten: ("Flatten", [], {}),
        nn.Linear: ("Gemm", ["weight", "bias"], {"transB": 1}),
    }
    state = net.state_dict()
    nodes, weights, source = [], [], "image"
    for name, layer in net.named_children():
        operator, parameters, attributes = operators[type(layer)]
        keys = [f"{name}.{parameter}" for parameter in parameters]
        weights += [numpy_helper.from_array(state[key].numpy(), key) for key in keys]
        result = "logits" if layer is net[-1] else f"{name}_out"
        node = helper.make_node(operator, [source, *keys], [result], name)
        node.attribute.extend(helper.make_attribute(key, value) for key, value in attributes.items())
        nodes.append(node)
        source = result
    image = helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, ["batch", 1, 28, 28])
    logits = helper.make_tensor_value_info("logits", onnx.TensorProto.FLOAT, ["batch", 10])
    graph = helper.make_graph(nodes, "fashion", [image], [logits], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def accuracy(model: Path, images: NDArray[np.float32], labels: NDArray[np.int64]) -> float:
    """Score the written file through ONNX Runtime."""
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    logits = np.concatenate([session.run(None, {"image": batch})[0] for batch in np.array_split(images, 40)])
    return float(np.mean(logits.argmax(axis=1) == labels))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"), help="folder of the four .gz files"
    )
    folder = parser.parse_args().data
    if not folder.is_dir():
        parser.error(f"{folder} is not a folder: install Debian's dataset-fashion-mnist, or pass --data")

    torch.manual_seed(0)
    torch.set_num_threads(1)  # The weights would otherwise depend on the number of cores.
    images, labels = read_split(folder, "train")
    net = network().to(memory_format=torch.channels_last)
    train(net, torch.from_numpy(images), torch.from_numpy(labels))

    model = to_onnx(net)
    onnx.checker.check_model(model, full_check=True)
    onnx.save(model, HERE / "fashion.onnx")
    np.savez_compressed(HERE / "fashion-samples.npz", image=images[:SAMPLES])
    print(f"test accuracy: {accuracy(HERE / 'fashion.onnx', *read_split(folder, 't10k')):.2%}")


if __name__ == "__main__":
    main()
