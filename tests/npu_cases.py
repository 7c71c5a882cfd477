"""A small model for each of an NPU's operator rules, with samples."""

from typing import NamedTuple

import numpy as np
from cases import build
from quantized import normal

NPU_CASES = {}
PICTURE, TOKENS = "float[N,4,8,8] x", "float[N,12,16] x"


class NpuCase(NamedTuple):
    model: object
    samples: list
    operators: set
    """Those that the quantized model must hold."""


def case(builder):
    NPU_CASES[builder.__name__] = builder
    return builder


def scalars(**values):
    return {name: np.array(value, np.float32) for name, value in values.items()}


def integers(**values):
    return {name: np.array(value, np.int64) for name, value in values.items()}


def on_pictures(body, operators, opset=17, **weights):
    """`body` follows c, a convolution's output with 8 channels, and gives y."""
    text = f"g ({PICTURE}) => (float[] y) {{ c = Conv<pads=[1,1,1,1]>(x, w, b)\n {body} }}"
    weights = {"w": normal(8, 4, 3, 3, scale=0.2), "b": normal(8, scale=0.3), **weights}
    samples = [{"x": normal(1, 4, 8, 8, seed=seed)} for seed in range(24)]
    return NpuCase(build(text, opset, **weights), samples, set(operators.split()))


def on_tokens(body, operators, opset=17, **weights):
    """`body` follows h, a matrix product's output with 16 channels, and gives y."""
    text = f"g ({TOKENS}) => (float[] y) {{ p = MatMul(x, w)\n h = Add(p, b)\n {body} }}"
    weights = {"w": normal(16, 16, scale=0.3), "b": normal(16), **weights}
    samples = [{"x": normal(1, 12, 16, seed=seed)} for seed in range(24)]
    return NpuCase(build(text, opset, **weights), samples, set(operators.split()))


@case
def moved_values():
    body = """r = Relu(c)
    m = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r)
    padded = Pad(m, pads)
    big = Resize<mode="nearest", nearest_mode="floor", coordinate_transformation_mode="asymmetric">(padded, , scales)
    left, right = Split<axis=1>(big)
    swapped = Concat<axis=1>(right, left)
    turned = Transpose<perm=[0,2,3,1]>(swapped)
    part = Slice(turned, start, stop, axis)
    size = Shape<end=1>(part)
    shape = Concat<axis=0>(size, rest)
    flat = Reshape(part, shape)
    y = Gemm(flat, head)"""
    constants = integers(pads=[0, 0, 1, 1] * 2, start=[2], stop=[5], axis=[1], rest=[-1])
    constants |= {"scales": np.float32([1, 1, 2, 2]), "head": normal(3 * 12 * 8, 10, scale=0.1)}
    return on_pictures(body, "MaxPool Pad Resize Split Concat Transpose Slice Reshape Gemm", **constants)


@case
def squeeze_and_excitation():
    body = """shifted = Add(c, three)
    clipped = Clip(shifted, zero, six)
    product = Mul(c, clipped)
    swish = Div(product, six)
    mean = GlobalAveragePool(swish)
    squeezed = Conv(mean, gate)
    opening = HardSigmoid(squeezed)
    gated = Mul(swish, opening)
    depthwise = Conv<group=8, pads=[1,1,1,1]>(gated, spatial)
    limited = Clip(depthwise, zero, six)
    y = Add(limited, c)"""
    constants = {"gate": normal(8, 8, 1, 1), "spatial": normal(8, 1, 3, 3), **scalars(zero=0, three=3, six=6)}
    return on_pictures(body, "HardSwish GlobalAveragePool HardSigmoid Mul Add", **constants)


@case
def constants_and_fixed_ranges():
    body = """leaky = LeakyRelu(c)
    scaled = Mul(leaky, factors)
    shifted = Sub(scaled, offsets)
    bent = Tanh(shifted)
    up = ConvTranspose<strides=[2,2]>(bent, spread, b)
    y = Sigmoid(up)"""
    constants = {
        "factors": normal(8, 1, 1),
        "offsets": normal(8, 1, 1, seed=1),
        "spread": normal(8, 8, 2, 2, scale=0.4),
    }
    return on_pictures(body, "LeakyRelu Mul Sub Tanh ConvTranspose Sigmoid", **constants)


@case
def normalized_pictures():
    body = """sloped = PRelu(c, slopes)
    batch = BatchNormalization(sloped, gain, b, b, gain)
    pooled = AveragePool<kernel_shape=[2,2], strides=[2,2]>(batch)
    y = InstanceNormalization(pooled, gain, b)"""
    constants = {"slopes": normal(8, 1, 1, scale=0.2), "gain": 1 + normal(8, scale=0.2)}
    return on_pictures(body, "PRelu AveragePool InstanceNormalization", **constants)


@case
def bias_beside_faint_weights():
    """On the product of the two scales, the first channel's bias would need far more than 32 bits."""
    weight, bias = normal(8, 4, 3, 3, scale=0.2), normal(8)
    weight[0], bias[0] = weight[0] * 1e-8, 3
    return on_pictures("y = Relu(c)", "Conv", w=weight, b=bias)


@case
def spelled_out_norm_and_gelu():
    body = """mean = ReduceMean<axes=[-1]>(h)
    centred = Sub(h, mean)
    squares = Pow(centred, two)
    variance = ReduceMean<axes=[-1]>(squares)
    safe = Add(variance, epsilon)
    deviation = Sqrt(safe)
    unit = Div(centred, deviation)
    scaled = Mul(unit, gain)
    norm = Add(scaled, b)
    wide = MatMul(norm, up)
    shrunk = Div(wide, root)
    erf = Erf(shrunk)
    raised = Add(erf, one)
    doubled = Mul(wide, raised)
    gelu = Mul(doubled, half)
    y = MatMul(gelu, down)"""
    constants = {"gain": 1 + normal(16, scale=0.2), "up": normal(16, 32, scale=0.3), "down": normal(32, 16)}
    constants |= scalars(two=2, epsilon=1e-5, root=2**0.5, one=1, half=0.5)
    return on_tokens(body, "LayerNormalization Gelu", 11, **constants)


@case
def weights_on_the_left():
    return on_tokens("y = MatMul(mix, h)", "MatMul", mix=normal(6, 12))


def attention(masking, operators, fill, shortest=5):
    """`masking` makes `masked` from `scores` and from `seen`, which is 1 for tokens and 0 for padding."""
    text = f"""g (int64[N,T] ids, int64[N,T] mask) => (float[N,T,16] y) {{
    e = Gather(table, ids)
    n = LayerNormalization(e, gain, shift)
    q = MatMul(n, wq)
    k = MatMul(n, wk)
    v = MatMul(n, wv)
    turned = Transpose<perm=[0,2,1]>(k)
    products = MatMul(q, turned)
    scores = Div(products, four)
    seen = Unsqueeze(mask, axis)
    {masking}
    shares = Softmax(masked)
    undefined = IsNaN(shares)
    defined = Where(undefined, zero, shares)
    y = MatMul(defined, v)
    }}"""
    weights = {name: normal(16, 16, seed=seed, scale=0.3) for seed, name in enumerate(("wq", "wk", "wv"))}
    weights |= {"table": normal(40, 16) * np.geomspace(0.05, 1, 40, dtype=np.float32)[:, None]}
    weights |= {"gain": 1 + normal(16, scale=0.1), "shift": normal(16, scale=0.1), **integers(axis=[1])}
    rng = np.random.default_rng(0)
    masks = (np.arange(12) < rng.integers(shortest, 13, (24, 1, 1))).astype(np.int64)
    samples = [{"ids": rng.integers(0, 40, (1, 12)), "mask": mask} for mask in masks]
    model = build(text, **weights, **scalars(four=4, zero=0, one=1, fill=fill))
    return NpuCase(model, samples, {"Gather", "LayerNormalization", "Softmax", *operators.split()})


ADDED_MASK = "real = Cast<to=1>(seen)\n unseen = Sub(one, real)\n bias = Mul(unseen, fill)\n masked = Add(scores, bias)"


@case
def added_mask():
    return attention(ADDED_MASK, "Cast Sub Add", np.finfo(np.float32).min)


@case
def selected_mask():
    return attention("flags = Cast<to=9>(seen)\n masked = Where(flags, scores, fill)", "Where", -np.inf)
