"""One-node models beyond lowering's own: products of attributes, and operators that fall back."""

from itertools import product

from tests.graph.lowering import operator_cases
from tests.graph.lowering.operator_cases import IMAGE, X

ROWS = "float[4,3] x"
SEQUENCE = "float[4,2,3] x"
TREE = (
    'nodes_modes=["BRANCH_LEQ","LEAF","LEAF"], nodes_nodeids=[0,1,2], nodes_treeids=[0,0,0], '
    "nodes_truenodeids=[1,0,0], nodes_falsenodeids=[2,0,0], nodes_featureids=[1,0,0], "
    "nodes_values=[0.0,0.0,0.0], n_targets=1, target_ids=[0,0], target_nodeids=[1,2], "
    "target_treeids=[0,0], target_weights=[-0.7,0.9]"
)
LINEAR = "coefficients=[0.5,-1.0,0.3,-0.5,1.0,-0.3], intercepts=[0.2,-0.2]"
PADDINGS = ('auto_pad="SAME_UPPER"', 'auto_pad="SAME_LOWER"', 'auto_pad="VALID"', "pads=[0,1,1,1]")


def recurrent(op_type, gates, settings, ways=1, more=("", "")):
    weights = f"float[{ways},{2 * gates},3] w, float[{ways},{2 * gates},2] r"
    inputs = f"{SEQUENCE}, {weights}, float[{ways},{4 * gates}] b{more[0]}"
    return inputs, f"{op_type}<hidden_size=2{settings}>(x, w, r, b{more[1]})", "y, h"


WINDOWS = [
    *(
        (IMAGE, f"{pool}<kernel_shape=[2,3], strides={strides}, {padding}, ceil_mode={up}>(x)")
        for pool, strides, padding, up in product(
            ("MaxPool", "AveragePool", "LpPool"), ([1, 1], [2, 3]), PADDINGS, (0, 1)
        )
    ),
    *(
        (f"{IMAGE}, float[4,2,3,2] w", f"Conv<group=2, strides={strides}, {padding}>(x, w)")
        for strides, padding in product(([1, 1], [2, 3]), PADDINGS)
    ),
    *(
        (
            f"{IMAGE}, float[4,1,3,2] w, float[2] b",
            f"ConvTranspose<group=2, strides=[2,3], output_padding={extra}, {padding}>(x, w, b)",
        )
        for extra, padding in product(
            ([0, 0], [1, 2]), (*PADDINGS, "output_shape=[14,25]", "output_shape=[5,6]")
        )
    ),
    *(
        (f"float[1,2,10,20] x, float[4] s = {{1,1,{scales}}}", f"Resize<{settings}>(x{roi}, s)")
        for scales, settings, roi in product(
            ("0.7,0.7", "2,0.5", "1.3,0.35"), ('mode="nearest"', 'mode="linear"'), ("", ', ""')
        )
    ),
    (f"{IMAGE}, float[4] s = {{1,1,2,3}}", "Upsample(x, s)"),
    (
        f"{IMAGE}, int64[2] s = {{5,5}}",
        'Resize<axes=[2,3], keep_aspect_ratio_policy="not_larger">(x, "", "", s)',
    ),
]

COUNTS = [
    ("int32[3,4] x", "NonZero(x)"),
    (f"{X}, bool[3] c", "Compress<axis=1>(x, c)"),
    (f"{X}, bool[9] c", "Compress(x, c)"),
    *(("int64[4,5] x", f"Unique<sorted={flag}>(x)", "y, i, j, n") for flag in (0, 1)),
    ("int64[9,1] x", "Unique<axis=0>(x)", "y, i, j, n"),
    (
        "float[1,9,4] b, float[1,2,9] s, int64[1] n = {3}, float[1] o = {0.2}, float[1] t = {0}",
        "NonMaxSuppression(b, s, n, o, t)",
    ),
    (
        f"{IMAGE}, int64[2] i = {{1,0}}, float[2,4] r = {{0.5,1,4,5.5,2,2,3,6}}",
        "RoiAlign<output_height=2, output_width=3>(x, r, i)",
    ),
    ("int64 a = {9}, int64 b = {-4}, int64 c = {-3}", "Range(a, b, c)"),
    (f"{X}, int64[2] s = {{-1,19}}", "Reshape(x, s)"),
    (f"{X}, int64[2] s = {{-2,1}}, int64[2] e = {{9,-1}}", "Slice(x, s, e)"),
    ("float[1,3,1] x", "Squeeze(x)"),
    (X, "Shape(x)"),
    (X, "Size(x)"),
    (X, "Dropout(x)"),
]

LAYERS = [
    *(
        recurrent(op_type, gates, settings, ways, more)
        for op_type, gates in (("RNN", 1), ("GRU", 3), ("LSTM", 4))
        for settings, ways, more in (
            ("", 1, ("", "")),
            (', direction="bidirectional", clip=0.9', 2, ("", "")),
            (', direction="reverse"', 1, (", int32[2] n = {3,0}, float[1,2,2] s", ", n, s")),
        )
    ),
    recurrent(
        "LSTM",
        4,
        ', activations=["sigmoid","Affine","ScaledTanh"], '
        "activation_alpha=[0.5,1.5], activation_beta=[0.1,0.7]",
    ),
    *(
        (f"float[2,6,{parts}] x", f"DFT<inverse={inverse}, onesided={onesided}>(x)")
        for parts, inverse, onesided in product((1, 2), (0, 1), (0, 1))
    ),
    ("float[2,6,1] x, int64 n = {8}", "DFT(x, n)"),
    ("float[2,30,1] x, float[8] w, int64 s = {3}", "STFT(x, s, w)"),
    ("float[2,30,2] x, int64 s = {4}, int64 n = {6}", 'STFT<onesided=0>(x, s, "", n)'),
    ("float[2,30] x, int64 s = {4}, int64 n = {6}", 'STFT(x, s, "", n)'),
    (X, "Softmax<axis=0>(x)"),
    (IMAGE, "MeanVarianceNormalization(x)"),
    (f"{IMAGE}, int64[2] s = {{5,11}}", "CenterCropPad<axes=[2,3]>(x, s)"),
    ("float[2,2,3] x, int64[4] s = {2,1,3,4}", "AffineGrid(x, s)"),
    ("float[2,2,3,4] q, float[2,2,5,4] k, float[2,2,5,4] v", "Attention<is_causal=1>(q, k, v)"),
    ("float[2,2,3,4] x, float[2,3,2] c, float[2,3,2] s", "RotaryEmbedding(x, c, s)"),
    *(("int64 n = {7}", f"{name}Window(n)") for name in ("Hann", "Hamming", "Blackman")),
]

FALLBACKS = [
    ("float[2,3,3] x", "Det(x)"),
    (f"{IMAGE}, float[2,5] r = {{0,0,0,4,4,1,2,1,5,6}}", "MaxRoiPool<pooled_shape=[2,2]>(x, r)"),
    ("float[1,2,4,4] x, float[3,2,2,2] w, float[1,8,3,3] o", "DeformConv(x, w, o)"),
    (
        "int64 m = {4}, int64 n = {16}, int64 r = {8000}, float a = {0}, float b = {3000}",
        "MelWeightMatrix(m, n, r, a, b)",
    ),
    *((ROWS, f'ai.onnx.ml.Normalizer<norm="{norm}">(x)') for norm in ("MAX", "L1", "L2")),
    (ROWS, "ai.onnx.ml.Binarizer<threshold=0.3>(x)"),
    (ROWS, "ai.onnx.ml.Scaler<offset=[0.1,0.2,0.3], scale=[2.0,3.0,4.0]>(x)"),
    (ROWS, "ai.onnx.ml.Scaler<offset=[0.1], scale=[2.0]>(x)"),
    (f"{ROWS}, int64[2] i = {{2,0}}", "ai.onnx.ml.ArrayFeatureExtractor(x, i)"),
    (ROWS, f"ai.onnx.ml.LinearRegressor<{LINEAR}, targets=2>(x)"),
    (ROWS, f"ai.onnx.ml.TreeEnsembleRegressor<{TREE}>(x)"),
    *(
        (
            ROWS,
            f"ai.onnx.ml.LinearClassifier<{LINEAR}, classlabels_ints=[3,7], "
            f'post_transform="{how}">(x)',
            "y, p",
        )
        for how in ("NONE", "LOGISTIC", "SOFTMAX")
    ),
    (f"{ROWS}, float[4,3] z", "SequenceConstruct(x, z)"),
    (X, "SplitToSequence<axis=1, keepdims=0>(x)"),
    (f"{X}, int64 s = {{5}}", "SplitToSequence<axis=2>(x, s)"),
]

CASES = [*operator_cases.CASES, *WINDOWS, *COUNTS, *LAYERS, *FALLBACKS]
