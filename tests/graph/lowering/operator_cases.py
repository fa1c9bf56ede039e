"""One-node models: the inputs, the node, and the outputs where they are not just `y`."""

X = "float[2,3,19] x"
PAIR = "float[2,3,19] x, float[3,1] z"
INTEGERS = "int32[3,19] x, int32[19] z"
FLAGS = "bool[3,19] x, bool[19] z"
IMAGE = "float[2,4,7,9] x"
CHANNELS = f"{IMAGE}, float[4] s, float[4] b"
QUANTISED = "float s = {0.25}, uint8 p = {3}"
WINDOW = "kernel_shape=[3,2], strides=[2,1], pads=[1,0,1,1]"

UNARY = """Abs Neg Sqrt Exp Log Tanh Sigmoid Erf Sin Cos Tan Asin Acos Atan Sinh Cosh Asinh Acosh
Atanh Floor Ceil Round Sign Reciprocal Relu LeakyRelu ThresholdedRelu Elu Selu Celu HardSigmoid
HardSwish Swish Softsign Softplus Mish Gelu Shrink IsNaN IsInf Identity Flatten Transpose Softmax
LogSoftmax Hardmax ArgMax ArgMin LpNormalization Trilu GlobalAveragePool GlobalMaxPool GlobalLpPool
Expm1 Log1p""".split()  # noqa: SIM905
BINARY = """Add Sub Mul Div Pow Max Min Sum Mean PRelu Less LessOrEqual Greater
GreaterOrEqual""".split()  # noqa: SIM905
REDUCTIONS = "Sum Prod Max Min Mean L1 L2 SumSquare LogSum LogSumExp".split()  # noqa: SIM905

CASES = [
    *((X, f"{name}(x)") for name in UNARY),
    *((PAIR, f"{name}(x, z)") for name in BINARY),
    *((FLAGS, f"{name}(x, z)") for name in ("And", "Or", "Xor")),
    *((INTEGERS, f"Bitwise{name}(x, z)") for name in ("And", "Or", "Xor")),
    *((X, f"Reduce{name}<axes=[1], keepdims=0>(x)") for name in REDUCTIONS),
    *((f"{X}, int64[2] a = {{0,-1}}", f"Reduce{name}(x, a)") for name in REDUCTIONS),
    (X, "ReduceSum<noop_with_empty_axes=1>(x)"),
    ("int32[3,19] x", "ReduceMean(x)"),
    ("int32[3,19] x", "BitwiseNot(x)"),
    ("bool[3,19] x", "Not(x)"),
    (INTEGERS, "Equal(x, z)"),
    (INTEGERS, "Max(x, z)"),
    ("int64[3,19] x, int64[1] z = {-2}", "Div(x, z)"),
    ("int64[3,19] x, int64[1] z = {-2}", "Mod(x, z)"),
    ("int64[3,19] x, int64[2,1,1] z = {3, 11}", "Pow(x, z)"),
    ("float[3,19] x, int64[19] z", "Pow(x, z)"),
    (PAIR, "Mod<fmod=1>(x, z)"),
    ("uint8[19] x, uint8[1] z = {5}", 'BitShift<direction="LEFT">(x, z)'),
    ("uint32[19] x, uint32[19] z", 'BitShift<direction="RIGHT">(x, z)'),
    (f"bool[19] c, {PAIR}", "Where(c, x, z)"),
    *((X, f"Cast<to={to}>(x)") for to in (3, 7, 9, 10, 11)),
    (X, "BitCast<to=6>(x)"),
    ("float16[3,19] x, float16[19] z", "Mul(x, z)"),
    ("double[3,19] x", "Softmax(x)"),
    (X, "Clip<min=-0.5, max=0.25>(x)"),
    (f"{X}, float high", 'Clip(x, "", high)'),
    (X, 'Gelu<approximate="tanh">(x)'),
    (X, "ArgMax<axis=-1, select_last_index=1, keepdims=0>(x)"),
    (X, "Softmax<axis=1>(x)"),
    (X, "DynamicQuantizeLinear(x)", "y, s, z"),
    (IMAGE, "MaxPool<kernel_shape=[7,7], pads=[3,2,3,4], dilations=[1,2]>(x)"),
    (X, "TopK<k=2>(x)", "y, i"),
    ("int32[3,19] x, int64[1] k = {5}", "TopK<largest=0>(x, k)", "y, i"),
    (f"{X}, int64 a = {{1}}", "CumSum<exclusive=1, reverse=1>(x, a)"),
    (f"{X}, int64 a = {{-1}}", "CumProd(x, a)"),
    (f"{X}, int64[3] s = {{0,-1,3}}", "Reshape(x, s)"),
    ("float[2,1,3] x", "Squeeze<axes=[1]>(x)"),
    ("float[2,1,3] x, int64[1] a = {-2}", "Squeeze(x, a)"),
    (X, "Unsqueeze<axes=[0,4]>(x)"),
    (f"{X}, int64[1] a = {{-1}}", "Unsqueeze(x, a)"),
    ("float[3,1] x, int64[3] s = {2,1,5}", "Expand(x, s)"),
    (f"{X}, int64[3] r = {{2,1,3}}", "Tile(x, r)"),
    (X, "Slice<starts=[1,-9], ends=[99,-1], axes=[0,2]>(x)"),
    (
        f"{X}, int64[1] s = {{99}}, int64[1] e = {{-99}}, int64[1] a = {{2}}, int64[1] t = {{-3}}",
        "Slice(x, s, e, a, t)",
    ),
    (X, "Split<axis=2, split=[4,15]>(x)", "y, z"),
    (f"{X}, int64[2] s = {{0,3}}", "Split<axis=1>(x, s)", "y, z"),
    (X, "Split<axis=2, num_outputs=3>(x)", "y, z, w"),
    (IMAGE, "DepthToSpace<blocksize=2>(x)"),
    ("float[1,8,3,5] x", 'DepthToSpace<blocksize=2, mode="CRD">(x)'),
    ("float[1,3,4,6] x", "SpaceToDepth<blocksize=2>(x)"),
    (f"{X}, float[2,0,19] e, float[2,5,19] z", "Concat<axis=1>(x, e, z, x)"),
    ("float[2,3] x, float[2,1] z", f"Concat<axis=1>({', '.join('xz' * 20)})"),
    (X, "Pad<pads=[0,1,2,1,-1,3], value=1.5>(x)"),
    (f"{X}, float v, int64[6] p = {{0,1,-2,1,0,3}}", "Pad(x, p, v)"),
    *(
        (f"{X}, int64[6] p = {{0,2,4,0,1,3}}", f'Pad<mode="{mode}">(x, p)')
        for mode in ("edge", "reflect")
    ),
    (f"{X}, int64[2] p = {{3,25}}, int64[1] a = {{-1}}", 'Pad<mode="wrap">(x, p, "", a)'),
    (f"{X}, int64 k", "Trilu<upper=0>(x, k)"),
    ("float[4,5] x", "EyeLike<k=1>(x)"),
    ("int64[2,5] i, float[2] v, int64 d = {4}", "OneHot<axis=1>(i, d, v)"),
    ("int64[2] s = {3,4}", "ConstantOfShape(s)"),
    ("float a = {1}, float b = {9}, float c = {1.5}", "Range(a, b, c)"),
    (f"{X}, int64[2,4] i", "Gather<axis=1>(x, i)"),
    (f"{X}, int32[2,3,5] i", "GatherElements<axis=2>(x, i)"),
    ("float[3,4,19] x, int64[5,2] i", "GatherND(x, i)"),
    (f"{X}, int64[2,4,1] i", "GatherND<batch_dims=1>(x, i)"),
    (f"{X}, int64[3] n = {{1,2,2}}", "ReverseSequence(x, n)"),
    (f"{X}, int64[2,1,17] i, float[2,1,17] u", "ScatterElements<axis=1>(x, i, u)"),
    (f"{X}, int64[2,3,19] i, float[2,3,19] u", 'ScatterElements<axis=1, reduction="add">(x, i, u)'),
    (f"{X}, float[2,19] u, int64[2,2] i = {{1,2,0,0}}", "ScatterND(x, i, u)"),
    ("float[3,19] x, int64[7,1] i, float[7,19] u", 'ScatterND<reduction="max">(x, i, u)'),
    ("float[2,9,4] x, float[2,3,4] u, int64[2] i = {1,5}", "TensorScatter(x, u, i)"),
    ("float[1,1,2] x, int64[1,1,2] i = {1,2}", "MaxUnpool<kernel_shape=[2], strides=[2]>(x, i)"),
    (f"{X}, float[3,19] s, float[3,19] b", "LayerNormalization<axis=1>(x, s, b)", "y, m, r"),
    (f"{X}, float[19] s", "RMSNormalization(x, s)"),
    (CHANNELS, "InstanceNormalization(x, s, b)"),
    (CHANNELS, "GroupNormalization<num_groups=2>(x, s, b)"),
    (f"{CHANNELS}, float[4] m, float[4] v = {{1,2,3,4}}", "BatchNormalization(x, s, b, m, v)"),
    (IMAGE, "LRN<size=3, alpha=0.5>(x)"),
    (IMAGE, f"MaxPool<{WINDOW}>(x)", "y, i"),
    (IMAGE, f"MaxPool<{WINDOW}, storage_order=1>(x)", "y, i"),
    (IMAGE, "MaxPool<kernel_shape=[2,2], strides=[2,3], dilations=[1,2], ceil_mode=1>(x)"),
    (IMAGE, f"AveragePool<{WINDOW}>(x)"),
    (IMAGE, 'AveragePool<kernel_shape=[2,2], auto_pad="SAME_LOWER">(x)'),
    (
        IMAGE,
        "AveragePool<kernel_shape=[3,3], strides=[3,4], pads=[1,1,0,0], "
        "ceil_mode=1, count_include_pad=1>(x)",
    ),
    (IMAGE, "AveragePool<kernel_shape=[8,12], strides=[8,12], ceil_mode=1>(x)"),
    (IMAGE, "MaxPool<kernel_shape=[19,21], pads=[9,10,9,10]>(x)"),
    (IMAGE, f"LpPool<{WINDOW}, p=3>(x)"),
    ("int64[2,1,3,5] x, int64[4,5,2] z", "MatMul(x, z)"),
    ("double[5] x, double[2,5,3] z", "MatMul(x, z)"),
    ("double[5,3] a, double[4,5] b, double[4] c", "Gemm<transA=1, transB=1, alpha=0.5>(a, b, c)"),
    ("double[2,3,3] a, double[3,4] b", 'Einsum<equation="...ii,ij">(a, b)'),
    (
        f"{IMAGE}, float[6,2,3,2] w, float[6] b",
        f"Conv<{WINDOW}, group=2, dilations=[1,2]>(x, w, b)",
    ),
    (f"{IMAGE}, float[4,3,3,2] w", f"ConvTranspose<{WINDOW}, group=2, output_padding=[1,0]>(x, w)"),
    (f"{IMAGE}, float[4,1,3,3] w", 'ConvTranspose<strides=[2,2], auto_pad="SAME_UPPER">(x, w)'),
    ("float[1,8,9] x, int64[2] s = {4,4}, int64[2] b = {2,2}", "Col2Im(x, s, b)"),
    (f"{X}, {QUANTISED}", "QuantizeLinear(x, s, p)"),
    ("int8[2,3,4] x, float[3] s, int8[3] p", "DequantizeLinear(x, s, p)"),
    ("uint8[3,5] a, uint8[5,4] b, uint8 p = {3}", "MatMulInteger(a, b, p, p)"),
    (
        f"uint8[3,5] a, uint8[5,4] b, {QUANTISED}, float t = {{0.3}}",
        "QLinearMatMul(a, s, p, b, s, p, t, p)",
    ),
    ("uint8[1,2,5,5] x, uint8[3,2,3,2] w, uint8 p = {3}", f"ConvInteger<{WINDOW}>(x, w, p)"),
    (
        f"uint8[1,2,5,5] x, uint8[3,2,3,2] w, int32[3] b, {QUANTISED}, float t = {{0.31}}",
        f"QLinearConv<{WINDOW}>(x, s, p, w, s, p, t, p, b)",
    ),
    *(
        (f"{IMAGE}, float[4] s = {{1,1,1.5,2}}", f'Resize<mode="{mode}">(x, s)')
        for mode in ("nearest", "linear")
    ),
    *(
        (
            f"{IMAGE}, float[0] e = {{}}, int64[4] s = {{2,4,17,5}}",
            f'Resize<mode="{mode}", coordinate_transformation_mode="{transformation}">(x, e, e, s)',
        )
        for mode in ("nearest", "linear", "cubic")
        for transformation in ("half_pixel", "align_corners", "asymmetric")
    ),
    (
        f"{IMAGE}, int64[2] s = {{3,4}}",
        'Resize<mode="linear", antialias=1, axes=[2,3]>(x, "", "", s)',
    ),
    *(
        (
            f"{IMAGE}, float[2,3,5,2] g",
            f'GridSample<mode="{mode}", padding_mode="{padding}", align_corners={corners}>(x, g)',
        )
        for mode, corners in (("nearest", 0), ("linear", 1), ("linear", 0), ("cubic", 0))
        for padding in ("zeros", "border", "reflection")
    ),
]
