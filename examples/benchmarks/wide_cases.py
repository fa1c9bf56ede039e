"""The cases of wide.py: small models in ONNX's text syntax, at sizes that nothing was tuned for.

Each has one open axis, `n`, and is run at three sizes: next to nothing, within the caches, and far
beyond them or compute-bound. A tensor whose name starts with `w` is a seeded weight. An integer
tensor called `NAME_50` holds numbers below 50.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Case:
    tensors: str
    body: str
    sizes: tuple[int, ...]
    opset: int = 21


def ints(name: str, *values: int) -> str:
    return f"{name} = Constant<value_ints={list(values)}>()"


def scalar(name: str, value: float, dtype: str = "float") -> str:
    return f"{name} = Constant<value={dtype} {{{value}}}>()"


FLAT, ROWS, PIXELS = (1, 70_001, 9_000_011), (1, 211, 23_003), (2, 45, 410)
VECTOR, MATRIX, IMAGE = "float[n] x", "float[n,333] x", "float[1,40,n,270] x"
DOUBLED = "s = Constant<value_floats=[1.,1.,2.,2.]>()"
POOL = "<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>"
PADDED = "<pads=[1,1,1,1]>"
SCALES = f"{scalar('s', 0.02)} {scalar('z', 121, 'uint8')} {scalar('zero', 0, 'int8')}"

ELEMENTWISE = {
    **{
        op: Case(VECTOR, f"y = {op}(x)", FLAT)
        for op in ("Relu", "Sigmoid", "Tanh", "Exp", "Erf", "Gelu", "Sin", "Round", "Softplus")
    },
    "Log of Abs": Case(VECTOR, f"{scalar('e', 0.01)} a = Abs(x) b = Add(a, e) y = Log(b)", FLAT),
    "Pow": Case(VECTOR, f"{scalar('e', 1.7)} a = Abs(x) y = Pow(a, e)", FLAT),
    **{
        f"Add {dtype}": Case(f"{dtype}[n] x, {dtype}[n] z", "y = Add(x, z)", FLAT)
        for dtype in ("float", "double", "float16", "int32", "int64", "uint8")
    },
    "Tanh double": Case("double[n] x", "y = Tanh(x)", FLAT),
    "Div int64": Case("int64[n] x", f"{scalar('d', 7, 'int64')} y = Div(x, d)", FLAT),
    "Mod int32": Case(
        "int32[n] x, int32[n] z", f"{scalar('o', 1, 'int32')} d = Add(z, o) y = Mod(x, d)", FLAT
    ),
    "Where": Case("float[n] x, float[n] z", "c = Less(x, z) y = Where(c, x, z)", FLAT),
    "And": Case("bool[n] x, bool[n] z", "y = And(x, z)", FLAT),
    "Cast to float16": Case(VECTOR, "y = Cast<to=10>(x)", FLAT),
    "Cast of uint8": Case("uint8[n] x", "y = Cast<to=1>(x)", FLAT),
    "Add of a row": Case(f"{MATRIX}, float[333] w", "y = Add(x, w)", ROWS),
    "Mul by a column": Case(f"{MATRIX}, float[n,1] z", "y = Mul(x, z)", ROWS),
    "Sub of 3 channels": Case("float[n,3] x, float[3] w", "y = Sub(x, w)", (1, 20_011, 2_000_003)),
    "QuantizeLinear": Case(VECTOR, f"{SCALES} y = QuantizeLinear(x, s, z)", FLAT),
    "DequantizeLinear": Case("uint8[n] x", f"{SCALES} y = DequantizeLinear(x, s, z)", FLAT),
    "DynamicQuantizeLinear": Case(VECTOR, "y, s, z = DynamicQuantizeLinear(x)", FLAT),
}

REDUCTIONS = {
    "ReduceSum of rows": Case(MATRIX, f"{ints('a', 1)} y = ReduceSum(x, a)", ROWS),
    "ReduceMean of columns": Case(MATRIX, f"{ints('a', 0)} y = ReduceMean(x, a)", ROWS),
    "ReduceMax of all": Case(VECTOR, "y = ReduceMax(x)", FLAT),
    "ReduceL2 of 5": Case("float[n,5] x", f"{ints('a', 1)} y = ReduceL2(x, a)", (1, 9001, 900_001)),
    "ReduceSum int64": Case("int64[n,333] x", f"{ints('a', 1)} y = ReduceSum(x, a)", ROWS),
    "ArgMax of rows": Case(MATRIX, "y = ArgMax<axis=1>(x)", ROWS),
    "ArgMax of a vector": Case(VECTOR, "y = ArgMax(x)", FLAT),
    "ArgMax of channels": Case(IMAGE, "y = ArgMax<axis=1>(x)", PIXELS),
    "CumSum of rows": Case(MATRIX, f"{scalar('a', 1, 'int64')} y = CumSum(x, a)", ROWS),
    "CumSum of columns": Case(MATRIX, f"{scalar('a', 0, 'int64')} y = CumSum(x, a)", ROWS),
    "Softmax": Case(MATRIX, "y = Softmax(x)", ROWS),
    "Softmax of 7": Case("float[n,7] x", "y = Softmax(x)", (1, 9001, 900_001)),
    "Softmax of one row": Case("float[1,n] x", "y = Softmax(x)", (2, 50_021, 3_000_017)),
    "Softmax of channels": Case(IMAGE, "y = Softmax<axis=1>(x)", PIXELS),
    "LogSoftmax": Case(MATRIX, "y = LogSoftmax(x)", ROWS),
    "LayerNormalization": Case(f"{MATRIX}, float[333] w", "y = LayerNormalization(x, w, w)", ROWS),
    "InstanceNormalization": Case(
        f"{IMAGE}, float[40] w", "y = InstanceNormalization(x, w, w)", PIXELS
    ),
    "GroupNormalization": Case(
        f"{IMAGE}, float[40] w", "y = GroupNormalization<num_groups=5>(x, w, w)", PIXELS
    ),
    "LRN": Case(IMAGE, "y = LRN<size=5>(x)", PIXELS),
}

MOVEMENT = {
    "Transpose": Case(MATRIX, "y = Transpose(x)", ROWS),
    "Transpose uint8": Case("uint8[n,270,3] x", "y = Transpose<perm=[2,0,1]>(x)", (1, 90, 5003)),
    "Transpose to channels last": Case(IMAGE, "y = Transpose<perm=[0,2,3,1]>(x)", PIXELS),
    "Concat": Case(f"{MATRIX}, float[n,70] z", "y = Concat<axis=1>(x, z, x)", ROWS),
    "Slice by 2": Case(
        MATRIX, f"{ints('a', 1)} {ints('e', 999)} {ints('s', 2)} y = Slice(x, a, e, a, s)", ROWS
    ),
    "Pad": Case(IMAGE, f"{ints('p', 0, 0, 1, 2, 0, 0, 1, 2)} y = Pad(x, p)", PIXELS),
    "Pad by reflection": Case(
        IMAGE, f'{ints("p", 0, 0, 1, 2, 0, 0, 1, 2)} y = Pad<mode="reflect">(x, p)', PIXELS
    ),
    "Tile": Case(MATRIX, f"{ints('r', 1, 3)} y = Tile(x, r)", ROWS),
    "DepthToSpace": Case(IMAGE, "y = DepthToSpace<blocksize=2>(x)", PIXELS),
    "Gather of rows": Case("float[9000,333] w, int64[n] i_9000", "y = Gather(w, i_9000)", ROWS),
    "Gather of elements": Case(
        "float[9000] x, int64[n] i_9000", "y = Gather(x, i_9000)", (1, 70_001, 2_000_003)
    ),
    "GatherElements": Case(
        f"{MATRIX}, int64[n,50] i_333", "y = GatherElements<axis=1>(x, i_333)", ROWS
    ),
    "ScatterElements": Case(
        f"{MATRIX}, int64[n,50] i_333, float[n,50] u",
        'y = ScatterElements<axis=1, reduction="add">(x, i_333, u)',
        ROWS,
    ),
    "ScatterND": Case(
        "float[900,333] x, int64[n,1] i_900, float[900,333] w",
        "u = GatherND(w, i_900) y = ScatterND(x, i_900, u)",
        ROWS,
    ),
    "OneHot": Case(
        "int64[n] i_333",
        f"{ints('d', 333)} v = Constant<value_floats=[0.,1.]>() y = OneHot(i_333, d, v)",
        ROWS,
    ),
    "Trilu": Case(MATRIX, "y = Trilu(x)", ROWS),
}

SELECTION = {
    "TopK of rows": Case(MATRIX, f"{ints('k', 5)} y, i = TopK(x, k)", ROWS),
    "TopK of one row": Case(
        "float[1,n] x", f"{ints('k', 40)} y, i = TopK(x, k)", (40, 50_021, 3_000_017)
    ),
    "TopK as a sort": Case(VECTOR, "k = Shape(x) y, i = TopK(x, k)", (1, 3001, 200_003)),
    "NonZero": Case("bool[n] x", "y = NonZero(x)", (1, 70_001, 3_000_017)),
    "Compress": Case(f"{MATRIX}, bool[n] c", "y = Compress<axis=0>(x, c)", ROWS),
    "Unique": Case("int64[n] i_5000", "y = Unique(i_5000)", (1, 3001, 200_003)),
}

IMAGES = {
    "MaxPool": Case(IMAGE, f"y = MaxPool{POOL}(x)", PIXELS),
    "MaxPool uint8": Case("uint8[1,40,n,270] x", f"y = MaxPool{POOL}(x)", PIXELS),
    "MaxPool 9x9": Case(
        "float[1,1,n,610] x", "y = MaxPool<kernel_shape=[9,9], pads=[4,4,4,4]>(x)", PIXELS
    ),
    "AveragePool": Case(IMAGE, f"y = AveragePool{POOL}(x)", PIXELS),
    "GlobalAveragePool": Case(IMAGE, "y = GlobalAveragePool(x)", PIXELS),
    "Resize nearest": Case(IMAGE, f'{DOUBLED} y = Resize(x, "", s)', PIXELS),
    "Resize linear": Case(IMAGE, f'{DOUBLED} y = Resize<mode="linear">(x, "", s)', PIXELS),
    "Resize cubic": Case(
        "float[1,3,n,270] x", f'{DOUBLED} y = Resize<mode="cubic">(x, "", s)', PIXELS
    ),
    "GridSample": Case("float[1,20,90,90] x, float[1,n,130,2] g", "y = GridSample(x, g)", PIXELS),
}

MATMULS = {
    "MatMul": Case(f"{MATRIX}, float[333,530] w", "y = MatMul(x, w)", (1, 211, 5003)),
    "MatMul to one column": Case(f"{MATRIX}, float[333,1] w", "y = MatMul(x, w)", ROWS),
    "MatMul 3x3": Case("float[n,3] x, float[3,3] w", "y = MatMul(x, w)", (1, 9001, 900_001)),
    "MatMul, large weight": Case(
        "float[n,3000] x, float[3000,5000] w", "y = MatMul(x, w)", (1, 7, 90)
    ),
    "MatMul of inputs": Case(f"{MATRIX}, float[333,530] z", "y = MatMul(x, z)", (1, 211, 5003)),
    "MatMul over the open axis": Case(
        "float[70,n] x, float[n,50] z", "y = MatMul(x, z)", (1, 900, 60_001)
    ),
    "MatMul, many small": Case(
        "float[n,4,4] x, float[n,4,4] z", "y = MatMul(x, z)", (1, 900, 200_003)
    ),
    "Gemm of inputs, transposed": Case(
        "float[3,200] x, float[n,200] z", "y = Gemm<transB=1>(x, z)", (1, 900, 60_001)
    ),
    **{
        f"MatMul {dtype}": Case(
            f"{dtype}[n,333] x, {dtype}[333,130] w", "y = MatMul(x, w)", (1, 211, 5003)
        )
        for dtype in ("double", "float16", "int32")
    },
    "MatMulInteger": Case(
        "uint8[n,333] x, int8[333,530] w", "y = MatMulInteger(x, w)", (1, 211, 5003)
    ),
    "MatMulInteger of inputs": Case(
        "uint8[n,333] x, int8[333,130] z", "y = MatMulInteger(x, z)", (1, 211, 5003)
    ),
    "QLinearMatMul": Case(
        "uint8[n,333] x, int8[333,530] w",
        f"{SCALES} {scalar('t', 9.0)} y = QLinearMatMul(x, s, z, w, s, zero, t, z)",
        (1, 211, 5003),
    ),
    "QLinearMatMul of inputs": Case(
        "uint8[6,n,48] x, uint8[6,48,n] k",
        f"{SCALES} {scalar('t', 9.0)} y = QLinearMatMul(x, s, z, k, s, z, t, z)",
        (1, 90, 700),
    ),
    "queries, then TopK": Case(
        "float[4,384] x, float[n,384] z",
        f"{ints('k', 10)} s = Gemm<transB=1>(x, z) y, i = TopK(s, k)",
        (10, 900, 50_000),
    ),
    "Einsum": Case(
        "float[n,6,40] x, float[n,40,9] z", 'y = Einsum<equation="bik,bkj->bji">(x, z)', ROWS
    ),
    "perceptron": Case(
        "float[n,30] x, float[30,64] w1, float[64,2] w2",
        "a = MatMul(x, w1) b = Relu(a) y = MatMul(b, w2)",
        (1, 900, 50_000),
    ),
    "Loop that carries its weights": Case(
        "float[n,333] x, float[333,333] w",
        f"{scalar('trips', 5000, 'int64')} {scalar('last', 19, 'int64')} "
        'same, y = Loop(trips, "", w, x) <body = b (int64 i, bool c, float[333,333] v, '
        "float[n,333] a) => (bool more, float[333,333] u, float[n,333] r) { more = Less(i, last) "
        f"u = Identity(v) m = MatMul(a, v) {scalar('g', 0.5)} h = Mul(m, g) r = Tanh(h) }}>",
        (1, 30, 400),
    ),
    "Attention": Case(
        "float[1,5,n,48] q, float[1,5,n,48] k, float[1,5,n,48] v",
        "y = Attention(q, k, v)",
        (1, 90, 1100),
        23,
    ),
    "LSTM": Case(
        "float[n,1,70] x, float[1,600,70] w, float[1,600,150] wr",
        "y = LSTM<hidden_size=150>(x, w, wr)",
        (1, 40, 900),
    ),
    "GRU in a batch": Case(
        "float[20,n,70] x, float[1,450,70] w, float[1,450,150] wr",
        "y = GRU<hidden_size=150>(x, w, wr)",
        (1, 9, 200),
    ),
    "STFT": Case(
        "float[1,n,1] x, float[400] w",
        f"{scalar('hop', 160, 'int64')} y = STFT(x, hop, w)",
        (400, 9000, 200_000),
    ),
    "DFT": Case("float[n,1024,1] x", "y = DFT(x)", (1, 30, 900)),
}

SIDES = (2, 45, 200)
CONVOLUTIONS = {
    "Conv 3x3": Case(f"{IMAGE}, float[56,40,3,3] w", f"y = Conv{PADDED}(x, w)", SIDES),
    "Conv 1x1": Case(f"{IMAGE}, float[56,40,1,1] w", "y = Conv(x, w)", SIDES),
    "Conv of one channel": Case(
        "float[1,1,n,610] x, float[1,1,5,5] w", "y = Conv<pads=[2,2,2,2]>(x, w)", PIXELS
    ),
    "Conv to 3 channels": Case(f"{IMAGE}, float[3,40,3,3] w", f"y = Conv{PADDED}(x, w)", SIDES),
    "Conv stem": Case(
        "float[1,3,n,270] x, float[40,3,5,5] w",
        "y = Conv<pads=[2,2,2,2], strides=[2,2]>(x, w)",
        PIXELS,
    ),
    "Conv dilated": Case(
        f"{IMAGE}, float[56,40,3,3] w", "y = Conv<pads=[3,3,3,3], dilations=[3,3]>(x, w)", SIDES
    ),
    "Conv depthwise": Case(
        f"{IMAGE}, float[40,1,5,5] w", "y = Conv<pads=[2,2,2,2], group=40>(x, w)", SIDES
    ),
    "Conv grouped": Case(
        f"{IMAGE}, float[60,10,3,3] w", "y = Conv<pads=[1,1,1,1], group=4>(x, w)", SIDES
    ),
    "Conv, weight as an input": Case(
        f"{IMAGE}, float[56,40,3,3] k", f"y = Conv{PADDED}(x, k)", SIDES
    ),
    "Conv 1-D of audio": Case(
        "float[1,1,n] x, float[96,1,128] w", "y = Conv<strides=[64]>(x, w)", (128, 9000, 160_000)
    ),
    "Conv 1-D": Case(
        "float[1,70,n] x, float[90,70,7] w", "y = Conv<pads=[3,3]>(x, w)", (1, 300, 20_011)
    ),
    "Conv 3-D": Case(
        "float[1,12,n,30,30] x, float[20,12,3,3,3] w",
        "y = Conv<pads=[1,1,1,1,1,1]>(x, w)",
        (1, 7, 60),
    ),
    "ConvTranspose": Case(
        f"{IMAGE}, float[40,24,4,4] w",
        "y = ConvTranspose<pads=[1,1,1,1], strides=[2,2]>(x, w)",
        SIDES,
    ),
    "ConvInteger": Case(
        "uint8[1,40,n,270] x, uint8[56,40,3,3] w", f"y = ConvInteger{PADDED}(x, w)", (2, 9, 45)
    ),
    "ConvInteger with a bias": Case(
        "float[1,40,n,270] x, uint8[56,40,3,3] w, int32[1,56,1,1] wb",
        f"{scalar('ws', 0.02)} {scalar('wz', 31, 'uint8')} q, s, z = DynamicQuantizeLinear(x) "
        f"c = ConvInteger{PADDED}(q, w, z, wz) b = Add(c, wb) f = Cast<to=1>(b) t = Mul(s, ws) "
        "y = Mul(f, t)",
        SIDES,
    ),
    "QLinearConv": Case(
        "uint8[1,40,n,270] x, int8[56,40,3,3] w",
        f"{SCALES} {scalar('t', 9.0)} y = QLinearConv{PADDED}(x, s, z, w, s, zero, t, z)",
        SIDES,
    ),
}

CASES = ELEMENTWISE | REDUCTIONS | MOVEMENT | SELECTION | IMAGES | MATMULS | CONVOLUTIONS
