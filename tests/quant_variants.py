"""More cases in the form of `quant_cases`: other members of its kinds, and other shapes that users' models take."""

import numpy as np
from cases import F, build
from onnx import helper, numpy_helper
from quant_cases import MS, between, case, dense, drawn, ints, normal, rotary, w

UNEVEN = np.geomspace(0.03, 30, 32).astype(F)


def head(steps, out="16,24", opset=17, **weights):
    """Two dense layers give `h`, of shape (16, 24), and `steps` turn that into `y`."""
    text = f"g (float[16,32] x) => (float[{out}] y) {{ p = MatMul(x, w) r = Relu(p) h = MatMul(r, v) {steps} }}"
    return build(text, opset, 10, w=w(32, 32), v=w(32, 24), **weights), *normal(16, 32)


def front(steps, opset=17, **weights):
    """`steps` turn `h`, which a dense layer gives in shape (16, 32), into `f`, which another reads."""
    text = f"g (float[16,32] x) => (float[16,8] y) {{ h = MatMul(x, w) {steps} y = MatMul(f, v) }}"
    return build(text, opset, 10, w=w(32, 32), v=w(32, 8), **weights), *normal(16, 32)


def alone(layer, shape, rank=None, **weights):
    """A model of the lines in `layer`, with no sizes declared for its output."""
    sizes = ",".join("?" * (rank or len(shape)))
    return build(f"g (float[{','.join(map(str, shape))}] x) => (float[{sizes}] y) {{ {layer} }}", **weights), *normal(
        *shape
    )


# Control flow


@case
def if_on_the_data():
    """Both branches have weights, and share one with the main graph."""
    branches = """s = ReduceSum <keepdims = 0> (x) c = Greater(s, zero) g = MatMul(x, w) h = If(c) <
        then_branch = a () => (float[16,24] p) { m = MatMul(x, w) p = Add(m, g) },
        else_branch = b () => (float[16,24] q) { q = MatMul(g, u) }>"""
    return dense(branches, w=w(32, 24), u=w(24, 24), zero=F(0))


@case
def weights_inside_branches():
    """Each branch holds its own initializer, under the same name."""
    model, *samples = dense(
        """s = ReduceSum <keepdims = 0> (x) c = Greater(s, zero) h = If(c) <
        then_branch = a () => (float[16,24] p) { p = MatMul(x, w) },
        else_branch = b () => (float[16,24] p) { p = MatMul(x, w) }>""",
        zero=F(0),
    )
    for seed, branch in enumerate(model.graph.node[2].attribute):
        branch.g.initializer.append(numpy_helper.from_array(w(32, 24, seed=seed), "w"))
    return model, *samples


@case
def scan_as_a_recurrent_layer():
    text = """g (float[6,4,32] x) => (float[6,4,24] y) {
        last, y = Scan(start, x) <num_scan_inputs = 1, body = b (float[4,24] s, float[4,32] e) => (float[4,24] n,
        float[4,24] o) { a = Gemm(e, w, c) r = MatMul(s, u) t = Add(a, r) n = Tanh(t) o = Identity(n) }> }"""
    return build(text, start=np.zeros((4, 24), F), w=w(32, 24), u=w(24, 24), c=w(24)), *normal(6, 4, 32)


@case
def scan_over_stacked_weights():
    """The weights of several layers lie in one array, which a Scan deals out."""
    scan = """g = MatMul(x, w) h = Scan(g, stack) <num_scan_inputs = 1,
        body = b (float[16,24] s, float[24,24] k) => (float[16,24] n) { m = MatMul(s, k) n = Tanh(m) }>"""
    return dense(scan, w=w(32, 24), stack=w(3, 24, 24, fan=24))


@case
def loop_whose_state_grows():
    loop = """g = MatMul(x, w) h = Loop(n, , g) <body = b (int64 i, bool c, float[16,24] s) => (bool d,
        float[16,24] o) { d = Identity(c) m = MatMul(s, u) t = Add(m, s) o = Add(t, s) }>"""
    return dense(loop, w=w(32, 24), u=w(24, 24), n=np.int64(6))


@case
def loop_that_never_runs():
    loop = """g = MatMul(x, w) h = Loop(n, , g) <body = b (int64 i, bool c, float[16,24] s) => (bool d,
        float[16,24] o) { d = Identity(c) o = MatMul(s, u) }>"""
    return dense(loop, w=w(32, 24), u=w(24, 24), n=np.int64(0))


@case
def sequence_map():
    steps = """g = MatMul(x, w) s = SplitToSequence(g) t = SequenceMap(s) <body = b (float[1,24] e) => (float[1,24] o) {
        o = MatMul(e, u) }> h = ConcatFromSequence <axis = 0> (t)"""
    return dense(steps, w=w(32, 24), u=w(24, 24))


@case
def function_called_twice():
    """Its two calls see values that differ a hundredfold."""
    model, *samples = dense(
        "a = local.Dense(x, w) b = Mul(a, big) h = local.Dense(b, u)", w=w(32, 24), u=w(24, 24), big=F(100)
    )
    body = [helper.make_node("Neg", ["i"], ["n"]), helper.make_node("MatMul", ["n", "k"], ["o"])]
    model.functions.append(helper.make_function("local", "Dense", ["i", "k"], ["o"], body, model.opset_import))
    model.opset_import.append(helper.make_opsetid("local", 1))
    return model, *samples


# Layouts of weights


@case
def weights_shared_by_unlike_layers():
    steps = "a = MatMul(x, w) b = Gemm <transB = 1> (a, w) c = Mul(b, wide) h = Gemm <alpha = 0.5> (c, w)"
    return dense(steps, w=w(32, 24), wide=UNEVEN)


@case
def weights_that_are_also_an_output():
    text = "g (float[16,32] x) => (float[16,24] y, float[32,24] w) { s = Mul(x, wide) m = MatMul(s, w) y = Mul(m, k) }"
    return build(text, w=w(32, 24) / UNEVEN[:, None], wide=UNEVEN, k=w(24)), *normal(16, 32)


@case
def weights_that_are_also_added():
    return alone("m = MatMul(x, w) y = Add(m, w)", (32, 32), w=w(32, 32))


@case
def gemm_whose_bias_is_its_weights():
    return alone("y = Gemm <alpha = 2.0> (x, w, w)", (32, 32), w=w(32, 32))


@case
def gemm_transposed_with_a_column_bias():
    return alone("y = Gemm <transA = 1, transB = 1, beta = 0.5> (x, w, b)", (32, 16), w=w(24, 32), b=w(16, 1))


@case
def gemm_with_weights_first():
    return alone("y = Gemm <transA = 1, transB = 1, alpha = 3.0> (w, x, b)", (16, 32), w=w(32, 24), b=w(24, 1))


@case
def gemm_with_a_computed_bias():
    return alone("a = Gemm(x, w) y = Gemm <beta = 2.0> (x, u, a)", (16, 32), w=w(32, 24), u=w(32, 24, seed=1))


@case
def batched_weights():
    sizes = np.geomspace(1, 100, 4).astype(F).reshape(4, 1, 1)
    return alone("h = MatMul(x, w) y = Div(h, s)", (4, 16, 32), w=w(4, 32, 24, fan=32) * sizes, s=sizes)


@case
def batched_weights_broadcast_over_a_matrix():
    return alone("y = MatMul(x, w)", (16, 32), 3, w=w(4, 32, 24, fan=32))


@case
def vector_weights():
    return alone("h = MatMul(x, w) a = MatMul(h, u) y = MatMul(k, a)", (8, 40, 32), 1, w=w(32, 32), u=w(32), k=w(8))


@case
def vector_input():
    return alone("h = MatMul(x, w) r = Add(h, b) y = MatMul(u, r)", (32,), w=w(32, 24), b=w(24), u=w(16, 24))


@case
def one_output_and_one_input_channel():
    return alone("h = Gemm(x, w, b) y = Gemm(h, u, c)", (16, 32), w=w(32, 1), b=w(1), u=w(1, 32), c=w(32))


@case
def grouped_conv_transpose():
    sizes = np.repeat(F([1, 100]), 4).reshape(8, 1, 1)
    layer = "t = ConvTranspose <group = 2, strides = [2,2]> (a, k, c2) b = Div(t, s)"
    return between(layer, k=w(8, 4, 3, 3) * sizes[..., None], c2=w(8, seed=2), s=sizes)


@case
def depthwise_conv_transpose():
    sizes = np.geomspace(1, 300, 8).astype(F).reshape(8, 1, 1)
    layer = "t = ConvTranspose <group = 8, strides = [2,2]> (a, k) b = Div(t, s)"
    return between(layer, k=w(8, 1, 4, 4) * sizes[..., None], s=sizes)


@case
def conv_with_a_channel_multiplier():
    return between(
        'b = Conv <group = 8, auto_pad = "SAME_LOWER", strides = [2,2]> (a, k)', channels=16, k=w(16, 1, 4, 4)
    )


@case
def conv_1d():
    layers = """a = Conv <dilations = [2], pads = [4,0]> (x, k, b) r = Relu(a) p = MaxPool <kernel_shape = [2]> (r)
        y = Conv <auto_pad = "VALID"> (p, u)"""
    return alone(layers, (2, 4, 40), k=w(8, 4, 3), b=w(8), u=w(8, 8, 3))


@case
def conv_3d():
    layers = """a = Conv(x, k) n = BatchNormalization(a, g, b, b, g) r = Relu(n)
        p = MaxPool <kernel_shape = [2,2,2]> (r)
        y = ConvTranspose <strides = [1,2,2]> (p, u, b)"""
    return alone(layers, (1, 4, 6, 6, 6), k=w(8, 4, 3, 3, 3), b=w(8), g=UNEVEN[12:20], u=w(8, 8, 1, 2, 2))


@case
def conv_with_a_computed_bias():
    return between("m = ReduceMean <axes = [0,2,3], keepdims = 0> (a) b = Conv(a, k, m)", k=w(8, 8, 1, 1, seed=3))


@case
def conv_with_computed_weights():
    return between("m = GlobalAveragePool(a) j = Mul(k, m) b = Conv(a, j)", k=w(8, 8, 1, 1, seed=3))


@case
def max_pool_with_indices():
    return between(
        """p, i = MaxPool <kernel_shape = [2,2], strides = [2,2]> (a) f = Cast <to = 1> (i) z = Mul(f, zero)
        b = Add(p, z)""",
        zero=F(0),
    )


@case
def einsum_layers():
    return dense('g = MatMul(x, w) h = Einsum <equation = "bi,oi->bo"> (g, u)', w=w(32, 32), u=w(24, 32))


@case
def einsum_alone():
    return alone('y = Einsum <equation = "bsd,dhk->bshk"> (x, w)', (2, 8, 32), 4, w=w(32, 4, 8, fan=32))


@case
def einsum_heads():
    layers = """q = Einsum <equation = "bsd,dhk->bshk"> (x, w) t = Tanh(q)
        y = Einsum <equation = "bshk,hkd->bsd"> (t, u)"""
    return alone(layers, (2, 8, 32), w=w(32, 4, 8, fan=32), u=w(4, 8, 32))


@case
def bias_that_masks_with_minus_inf():
    bias = np.where(np.arange(24) % 3, 0, -np.inf).astype(F)
    return alone("h = Gemm(x, w, b) y = Softmax(h)", (16, 32), w=w(32, 24), b=bias)


@case
def table_that_masks_with_the_lowest_float():
    gaps = np.arange(32)[:, None] - np.arange(32)
    text = """g (float[32,32] x, int64[32] at) => (float[32,32] y) {
        h = MatMul(x, w) m = Gather(t, at) a = Add(h, m) s = Softmax(a) y = MatMul(s, w) }"""
    samples = drawn(lambda rng: {"x": rng.normal(size=(32, 32)).astype(F), "at": np.arange(32)})
    return build(text, w=w(32, 32), t=np.where(gaps < 0, np.finfo(F).min, -gaps / 4).astype(F)), *samples


@case
def bidirectional_gru():
    layer = 'y = GRU <hidden_size = 16, direction = "bidirectional"> (x, w, r, b)'
    return alone(layer, (5, 2, 8), 4, w=w(2, 48, 8, fan=8), r=w(2, 48, 16, fan=16), b=w(2, 96) / 4)


@case
def sparse_weights():
    model, *samples = dense("h = MatMul(x, w)")
    at = np.arange(0, 32 * 24, 5)
    values, places = numpy_helper.from_array(w(len(at)), "w"), numpy_helper.from_array(at)
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, (32, 24)))
    return model, *samples


@case
def weights_normalized_in_the_graph():
    steps = "n = ReduceL2 <axes = [0]> (d) u = Div(d, n) k = Mul(u, g) h = MatMul(x, k)"
    return dense(steps, d=w(32, 24) * 50, g=w(24) + 1)


@case
def dead_channels():
    """Some weights are all zero, and some channels never pass their Relu."""
    kernel, bias = w(8, 8, 3, 3), np.array([0, -100, 0, 0, -100, 0, 1, 1], F)
    kernel[::3], kernel[:, 1] = 0, 0
    return between("t = Conv(a, k, d) b = Relu(t)", k=kernel, d=bias)


@case
def layer_of_zeros():
    """An adapter that was never trained."""
    return dense(
        "g = MatMul(x, w) a = MatMul(x, z) b = MatMul(a, u) h = Add(g, b)",
        w=w(32, 24),
        z=np.zeros((32, 4), F),
        u=w(4, 24),
    )


@case
def tiny_and_huge_units():
    return dense(
        "s = Mul(x, tiny) g = MatMul(s, w) k = MatMul(g, u) h = Mul(k, tiny)",
        tiny=F(1e-15),
        w=w(32, 24) * F(1e15),
        u=w(24, 24) * F(1e15),
    )


@case
def table_with_one_wide_column():
    table = w(64, 32, fan=1) * np.where(np.arange(32) == 0, 300, 1).astype(F)
    text = "g (int64[2,16] i) => (float[2,16,8] y) { e = Gather(t, i) y = MatMul(e, v) }"
    model = build(text, t=table, v=w(32, 8) / np.abs(table).mean(0)[:, None])
    return model, *drawn(lambda rng: {"i": rng.integers(-64, 64, (2, 16))})


@case
def table_of_integers_in_floats():
    """A table of ids that are kept as floats, and cast back."""
    text = """g (float[16,32] x, int64[16] i) => (float[16,16,8] y) { f = Gather(t, i) j = Cast <to = 7> (f)
        e = Gather(big, j) h = MatMul(x, w) y = Add(e, h) }"""
    table = np.random.default_rng(0).integers(1000, size=(32, 16)).astype(F)
    model = build(text, t=table, big=w(1100, 8, fan=1), w=w(32, 8))
    return model, *drawn(lambda rng: {"x": rng.normal(size=(16, 32)).astype(F), "i": rng.integers(32, size=16)})


# Types and inputs


def typed(name, dtype):
    text = f"""g (float[16,32] x) => (float[16,8] y) {{ c = Cast <to = {name}> (x) m = MatMul(c, w)
        h = Cast <to = 1> (m) y = MatMul(h, v) }}"""
    return build(text, w=w(32, 24).astype(dtype), v=w(24, 8)), *normal(16, 32)


@case
def one_layer_in_float64():
    return typed(11, np.float64)


@case
def one_layer_in_float16():
    return typed(10, np.float16)


@case
def float16_cnn():
    text = """g (float16[1,4,8,8] x) => (float16[1,8,4,4] y, float16[1,8,6,6] r) { c = Conv(x, k, b)
        r = Clip(c, zero, six)
        s = Shape(r) o = ConstantOfShape <value = float16[1] {15360}> (s) p = Add(r, o) y = Conv(p, u) }"""
    weights = {"k": w(8, 4, 3, 3), "b": w(8), "u": w(8, 8, 3, 3), "zero": F(0), "six": F(6)}
    return build(text, **{name: each.astype("f2") for name, each in weights.items()}), *normal(1, 4, 8, 8, dtype="f2")


@case
def weights_stored_in_bfloat16():
    return dense("k = Cast <to = 1> (w) h = MatMul(x, k)", w=w(32, 24).astype(helper.tensor_dtype_to_np_dtype(16)))


@case
def weights_cast_like_their_input():
    return alone("n = Neg(x) k = CastLike(w, n) y = MatMul(n, k)", (16, 32), w=w(32, 24))


@case
def pixels_in_uint8():
    text = """g (uint8[1,12,12,3] x) => (float[1,8,8,8] y) { t = Transpose <perm = [0,3,1,2]> (x) f = Cast <to = 1> (t)
        s = Sub(f, mean) n = Div(s, mean) c = Conv(n, k) r = Relu(c) y = Conv(r, u) }"""
    model = build(text, mean=F([120, 110, 100]).reshape(3, 1, 1), k=w(8, 3, 3, 3), u=w(8, 8, 3, 3))
    return model, *drawn(lambda rng: {"x": rng.integers(256, size=(1, 12, 12, 3), dtype=np.uint8)})


@case
def some_samples_are_empty():
    text = "g (float[N,32] x) => (float[N,8] y) { h = Gemm(x, w, b) r = Relu(h) y = MatMul(r, v) }"
    model = build(text, w=w(32, 24), b=w(24), v=w(24, 8))
    return model, *drawn(lambda rng: {"x": rng.normal(size=(rng.choice([0, 16]), 32)).astype(F)})


@case
def a_tensor_is_always_empty():
    steps = "g = MatMul(x, w) e = Slice(g, zero, zero) m = MatMul(e, u) h = Concat <axis = 0> (g, m)"
    return dense(steps, w=w(32, 24), u=w(24, 24), zero=ints(0))


@case
def input_of_unknown_rank():
    model, *samples = dense("g = MatMul(x, w) h = Add(g, b)", w=w(32, 24), b=w(24))
    model.graph.input[0].type.tensor_type.ClearField("shape")
    return model, *samples


@case
def input_with_a_default_that_samples_give():
    text = "g (float[16,32] x, float[32] k) => (float[16,8] y) { s = Mul(x, k) y = MatMul(s, w) }"
    model = build(text, k=np.ones(32, F), w=w(32, 8))
    return model, *drawn(lambda rng: {"x": rng.normal(size=(16, 32)).astype(F), "k": rng.uniform(2, 4, 32).astype(F)})


@case
def outputs_that_are_copies():
    text = """g (float[16,32] x) => (float[16,24] h, float[16,24] copy, float[16,32] x, float[16,8] y, float[24] k) {
        h = MatMul(x, w) copy = Identity(h) k = Identity(b) a = Add(copy, k) y = MatMul(a, v) }"""
    return build(text, w=w(32, 24), b=w(24), v=w(24, 8)), *normal(16, 32)


@case
def names_like_the_quantizers_own():
    steps = (
        "x_quantized = MatMul(x, w) x_scale = Neg(x_quantized) w_quantized = Add(x_scale, w_scale) h = Neg(w_quantized)"
    )
    return dense(steps, w=w(32, 24), w_scale=w(24))


@case
def sklearn_classifier():
    """Raw features, a Scaler, and a ZipMap."""
    sizes = np.geomspace(1e-2, 1e4, 12).astype(F)
    text = """g (float[N,12] x) => (int64[N] label, seq(map(int64, float)) y) {
        s = ai.onnx.ml.Scaler(x) c = Cast <to = 1> (s) m = MatMul(c, w) a = Add(m, b) r = Relu(a) n = MatMul(r, v)
        p = Softmax(n) i = ArgMax <axis = 1> (p) f = ai.onnx.ml.ArrayFeatureExtractor(classes, i)
        label = Reshape(f, flat)
        y = ai.onnx.ml.ZipMap <classlabels_int64s = [0,1,2,3]> (p) }"""
    weights = {"w": w(12, 24), "b": w(1, 24), "v": w(24, 4) * 3, "classes": ints(0, 1, 2, 3), "flat": ints(-1)}
    model = build(text, domains=', "ai.onnx.ml" : 1', **weights)
    model.graph.node[0].attribute.extend(map(helper.make_attribute, ("offset", "scale"), (5 * sizes, 1 / sizes)))
    return model, *drawn(lambda rng: {"x": (rng.normal(5, 1, (16, 12)) * sizes).astype(F)})


@case
def raw_features_one_row_at_a_time():
    sizes, means = np.geomspace(1e-2, 1e4, 32).astype(F), np.geomspace(1e3, 1, 32).astype(F)
    text = "g (float[1,32] x) => (float[1,8] y) { h = Gemm(x, w, b) r = Relu(h) y = MatMul(r, v) }"
    model = build(text, w=w(32, 24) / sizes[:, None], b=-means @ w(32, 24), v=w(24, 8))
    return model, *drawn(lambda rng: {"x": (rng.normal(means, 1, (1, 32)) * sizes).astype(F)}, n=64)


@case
def fused_attention_and_norm():
    text = """g (float[1,16,32] x) => (float[1,16,24] y) { a = com.microsoft.Attention <num_heads = 4> (x, qkv, c)
        m = MatMul(a, u) n = com.microsoft.SkipLayerNormalization(m, x, g, b) h = MatMul(n, v)
        y = com.microsoft.BiasGelu(h, d) }"""
    weights = {"qkv": w(32, 96), "c": w(96), "u": w(32, 32), "g": UNEVEN, "b": w(32), "d": w(24)}
    return build(text, domains=MS, v=w(32, 24) / UNEVEN[:, None], **weights), *normal(1, 16, 32)


# Steep functions


@case
def outputs_of_very_different_scale():
    text = "g (float[16,32] x) => (float[16,8] y, float[16,8] z) { h = MatMul(x, w) y = MatMul(h, u) z = MatMul(h, v) }"
    wide = np.repeat(F([1e3, 1e-3]), 12)
    halves = {"u": w(24, 8) * (wide > 1)[:, None], "v": w(24, 8) * (wide < 1)[:, None]}
    return build(text, w=w(32, 24) * wide, **halves), *normal(16, 32)


@case
def phase_head():
    return head("re, im = Split <axis = 1> (h) q = Div(im, re) t = Atan(q) d = Add(t, t) y = Cos(d)", "16,12")


@case
def depth_head():
    return head("s = Sigmoid(h) m = Mul(s, ten) a = Add(m, floor) y = Reciprocal(a)", ten=F(10), floor=F(0.01))


@case
def exp_head():
    return head("m = Mul(h, k) y = Exp(m)", k=F(3))


@case
def sine_of_high_frequency():
    return front("m = Mul(h, k) f = Sin(m)", k=F(10))


@case
def log_of_a_relu():
    return front("r = Relu(h) m = MatMul(r, bank) a = Add(m, floor) f = Log(a)", bank=np.diag(UNEVEN), floor=F(1e-2))


@case
def root_of_energies():
    steps = "s = Mul(h, h) q = Mul(s, s) o = Mul(q, q) m = MatMul(o, bank) r = Sqrt(m) t = Sqrt(r) f = Sqrt(t)"
    return front(steps, bank=np.eye(32, dtype=F))


@case
def linear_attention():
    """Its divisor is a weighted sum of positive values, some of which are small."""
    steps = "k = Add(h, h) e = Exp(k) n = MatMul(e, mix) d = MatMul(e, sums) f = Div(n, d)"
    return front(steps, mix=w(32, 32, seed=4), sums=np.ones((32, 1), F))


@case
def layer_norm_spelled_out():
    steps = """m = ReduceMean <axes = [-1]> (h) d = Sub(h, m) s = Pow(d, two) var = ReduceMean <axes = [-1]> (s)
        e = Add(var, eps) r = Sqrt(e) n = Div(d, r) k = Mul(n, g) a = Add(k, b) f = MatMul(a, u)"""
    return front(steps, 11, two=F(2), eps=F(1e-5), g=UNEVEN, b=UNEVEN * 5, u=w(32, 32, seed=5) / UNEVEN[:, None])


@case
def rows_of_very_different_size_are_normalized():
    text = """g (float[16,32] x) => (float[16,24] y) { h = MatMul(x, w) n = ReduceL2 <axes = [1]> (h) y = Div(h, n) }"""
    samples = drawn(lambda rng: {"x": (rng.normal(size=(16, 32)) * rng.permutation(UNEVEN)[:16, None]).astype(F)})
    return build(text, w=w(32, 24)), *samples


@case
def instance_norm_of_a_faint_signal():
    """Each channel's mean dwarfs its spread, and the normalization takes the mean away."""
    steps = "t = Conv(a, k, far) b = InstanceNormalization(t, g, g)"
    return between(steps, k=w(8, 8, 1, 1, seed=2), far=w(8) * 2000, g=np.ones(8, F))


@case
def small_difference_of_two_layers():
    return dense("a = MatMul(x, w) b = MatMul(x, u) h = Sub(a, b)", w=w(32, 24), u=w(32, 24) + w(32, 24, seed=1) / 30)


@case
def rotary_angles_on_longer_texts():
    return rotary("e = Unsqueeze(p, two) angle = MatMul(e, rates)", (1, 16), (50, 400))


@case
def timestep_embedding():
    text = """g (float[16,1] t) => (float[16,8] y) { a = Gemm(t, rates) s = Sin(a) c = Cos(a)
        e = Concat <axis = 1> (s, c)
        y = MatMul(e, w) }"""
    model = build(text, rates=np.geomspace(1, 1e-4, 16, dtype=F)[None], w=w(32, 8))
    return model, *drawn(lambda rng: {"t": rng.uniform(0, 1000, (16, 1)).astype(F)})


@case
def boxes_that_pass_a_threshold():
    """The output's shape depends on the data."""
    text = """g (float[64,32] x) => (float[64,8] y, float[K,8] kept) { y = MatMul(x, w) s = ReduceMax <axes = [1],
        keepdims = 0> (x) c = Greater(s, two) kept = Compress <axis = 0> (y, c) }"""
    return build(text, w=w(32, 8), two=F(2)), *normal(64, 32)


@case
def lstm_on_raw_features():
    sizes = np.geomspace(0.01, 100, 8).astype(F)
    text = "g (float[5,2,8] x) => (float[5,1,2,16] y) { s = LSTM <hidden_size = 16> (x, w, r) y = MatMul(s, v) }"
    model = build(text, w=w(1, 64, 8, fan=8) / sizes, r=w(1, 64, 16, fan=16), v=w(16, 16))
    return model, *drawn(lambda rng: {"x": rng.normal(size=(5, 2, 8)).astype(F) * sizes})


@case
def fused_attention_on_raw_features():
    text = """g (float[1,16,32] x) => (float[1,16,8] y) {
        a = com.microsoft.Attention <num_heads = 4> (x, qkv, c) y = MatMul(a, v) }"""
    model = build(text, domains=MS, qkv=w(32, 96) / UNEVEN[:, None], c=w(96), v=w(32, 8))
    return model, *drawn(lambda rng: {"x": rng.normal(size=(1, 16, 32)).astype(F) * UNEVEN})
