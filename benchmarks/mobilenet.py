"""MobileNetV3-Large over a timm checkpoint, which spares installing timm and the torchvision that it needs."""

import torch
from torch import Tensor, nn
from torch.nn import functional

STAGES = ((1, 1), (2, 2), (3, 2), (4, 2), (2, 1), (3, 2))
"""The number of blocks, and the first one's stride. The weights' shapes give the rest."""
RELU_STAGES = 3


class MobileNetV3(nn.Module):
    """From `pixel_values` (batch, 3, 224, 224) to `logits`."""

    def __init__(self, checkpoint: dict[str, Tensor]) -> None:
        super().__init__()
        for name, weight in checkpoint.items():
            self.register_buffer(name.replace(".", "_"), weight)

    def forward(self, pixel_values: Tensor) -> Tensor:
        x = functional.hardswish(self._norm(self._conv(pixel_values, "conv_stem", 2), "bn1"))
        for stage, (blocks, stride) in enumerate(STAGES):
            for block in range(blocks):
                x = self._block(x, stage, block, 1 if block else stride)
        x = functional.hardswish(self._norm(self._conv(x, "blocks_6_0_conv"), "blocks_6_0_bn1"))
        x = functional.hardswish(self._conv(functional.adaptive_avg_pool2d(x, 1), "conv_head"))
        return functional.linear(x.flatten(1), self.get_buffer("classifier_weight"), self.get_buffer("classifier_bias"))

    def _block(self, x: Tensor, stage: int, block: int, stride: int) -> Tensor:
        name = f"blocks_{stage}_{block}"
        activation = functional.relu if stage < RELU_STAGES else functional.hardswish
        if stage == 0:
            y = activation(self._norm(self._conv(x, f"{name}_conv_dw"), f"{name}_bn1"))
            return x + self._norm(self._conv(y, f"{name}_conv_pw"), f"{name}_bn2")
        y = activation(self._norm(self._conv(x, f"{name}_conv_pw"), f"{name}_bn1"))
        y = activation(self._norm(self._conv(y, f"{name}_conv_dw", stride), f"{name}_bn2"))
        if hasattr(self, f"{name}_se_conv_reduce_weight"):
            squeezed = functional.relu(self._conv(y.mean((2, 3), keepdim=True), f"{name}_se_conv_reduce"))
            y = y * functional.hardsigmoid(self._conv(squeezed, f"{name}_se_conv_expand"))
        y = self._norm(self._conv(y, f"{name}_conv_pwl"), f"{name}_bn3")
        return x + y if block else y

    def _conv(self, x: Tensor, name: str, stride: int = 1) -> Tensor:
        weight, bias = self.get_buffer(f"{name}_weight"), getattr(self, f"{name}_bias", None)
        return torch.conv2d(x, weight, bias, stride, weight.shape[-1] // 2, groups=x.shape[1] // weight.shape[1])

    def _norm(self, x: Tensor, name: str) -> Tensor:
        parts = ("running_mean", "running_var", "weight", "bias")
        return functional.batch_norm(x, *(self.get_buffer(f"{name}_{part}") for part in parts))
