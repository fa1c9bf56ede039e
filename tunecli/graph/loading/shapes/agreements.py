"""The operators whose inputs have axes that must be equal."""

from tunecli.graph.loading.shapes.site import Place, Site, shapes
from tunecli.graph.semantics.einsum import einsum_labels
from tunecli.ops.task import Shape

# fmt: off
_BROADCASTING = (
    "Add", "And", "BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Div", "Equal", "Greater",
    "GreaterOrEqual", "Less", "LessOrEqual", "Max", "Mean", "Min", "Mod", "Mul", "Or", "Pow", "Sub",
    "Sum", "Where", "Xor",
)
# fmt: on


@shapes(*_BROADCASTING)
def _broadcast(site: Site) -> None:
    site.broadcast(range(len(site.node.inputs)))


@shapes("LayerNormalization", "PRelu", "RMSNormalization")
def _parameters(site: Site) -> None:
    site.broadcast(range(len(site.node.inputs)), onto=site.shape())


@shapes("MatMul", "MatMulInteger", "QLinearMatMul")
def _matmul(site: Site) -> None:
    second = 3 if site.node.is_a("QLinearMatMul") else 1
    site.unify((0, -1), (second, -min(len(site.shape(second)), 2)))
    site.broadcast((0, second), skipped=2)


@shapes("Gemm")
def _gemm(site: Site) -> None:
    rows, columns = int(bool(site.attributes["transA"])), int(not site.attributes["transB"])
    site.unify((0, 1 - rows), (1, 1 - columns))
    site.broadcast([2], onto=(site.shape(0)[rows], site.shape(1)[columns]))


@shapes("Einsum")
def _einsum(site: Site) -> list[Shape]:
    ranks = [len(site.shape(at)) for at in range(len(site.node.inputs))]
    equation = "".join(site.attributes["equation"].split())
    terms = equation.partition("->")[0].split(",")
    unnamed = max(
        rank - len(term.replace("...", "")) for rank, term in zip(ranks, terms, strict=False)
    )
    # A result of this rank has room for every unnamed axis. Those that no operand has are dropped.
    *operands, result = einsum_labels(equation, [*ranks, unnamed + len(equation)])
    places: dict[str, list[Place]] = {}
    for position, labels in enumerate(operands):
        for axis, label in enumerate(labels):
            site.unify((position, labels.index(label)), (position, axis))
            places.setdefault(label, []).append((position, axis))
    sizes = {label: site.common(site.sizes_at(own)) for label, own in places.items()}
    site.stretch({place: sizes[label] for label, own in places.items() for place in own})
    keeps_unnamed = "->" not in equation or "..." in equation.partition("->")[2]
    kept = (label for label in result if label in sizes and (keeps_unnamed or label.isalpha()))
    return [tuple(sizes[label] for label in kept)]


@shapes("Concat")
def _concat(site: Site) -> list[Shape]:
    joined, positions = site.axis(site.attributes["axis"]), range(len(site.node.inputs))
    return [
        tuple(
            sum(site.shape(position)[axis] for position in positions)
            if axis == joined
            else site.unify(*((position, axis) for position in positions))
            for axis in range(len(site.shape()))
        )
    ]


@shapes("BatchNormalization", "InstanceNormalization", "GroupNormalization")
def _channels(site: Site) -> None:
    if len(site.shape()) > 1:
        site.unify((0, 1), *((position, 0) for position in range(1, len(site.node.inputs))))


@shapes("Gather")
def _gather(site: Site) -> None:
    size, indices = site.shape()[site.axis(site.attributes["axis"])], site.node.inputs[1]
    known = site.graph.known(indices)
    if known is not None and known.size and not (isinstance(size, int) and known.dtype != object):
        extremes = known.ravel().tolist() if known.dtype == object else [known.min(), known.max()]
        for index in extremes:
            index = index if known.dtype == object else int(index)
            site.at_most(index + 1, size, "its indices to be in range")
            site.at_most(-index, size, "its indices to be in range")


@shapes("GatherElements", "ScatterElements")
def _elements(site: Site) -> None:
    along = site.axis(site.attributes["axis"])
    for axis, size in enumerate(site.shape()):
        if site.has(2):
            site.unify((1, axis), (2, axis))
        if axis != along:
            site.at_most(site.shape(1)[axis], size, "indices that are no larger than its data")


@shapes("GatherND")
def _gather_slices(site: Site) -> list[Shape] | None:
    batch, depth = site.attributes["batch_dims"], site.shape(1)[-1]
    for axis in range(batch):
        site.unify((0, axis), (1, axis))
    if not isinstance(depth, int):
        return None
    return [(*site.shape(1)[:-1], *site.shape()[batch + depth :])]


@shapes("ScatterND")
def _scatter_slices(site: Site) -> None:
    *rows, depth = site.shape(1)
    for axis in range(len(rows)):
        site.unify((1, axis), (2, axis))
    for axis in range(depth - len(site.shape()) if isinstance(depth, int) else 0, 0):
        site.unify((0, axis), (2, axis))


@shapes("GridSample")
def _grid_sample(site: Site) -> None:
    site.unify((0, 0), (1, 0))
    site.unify((1, -1), size=len(site.shape()) - 2)


@shapes("ReverseSequence")
def _reverse_sequence(site: Site) -> None:
    site.unify((0, site.axis(site.attributes["batch_axis"])), (1, 0))


@shapes("RoiAlign")
def _roi_align(site: Site) -> None:
    site.unify((1, 0), (2, 0))
    site.unify((1, 1), size=4)


@shapes("TensorScatter")
def _tensor_scatter(site: Site) -> None:
    along = site.axis(site.attributes["axis"])
    for axis in range(len(site.shape())):
        if axis != along:
            site.unify((0, axis), (1, axis), *[(2, 0)] * (axis == 0 and site.has(2)))
    site.at_most(site.shape(1)[along], site.shape()[along], "an update that fits its cache")


@shapes("RNN", "GRU", "LSTM")
def _recurrence(site: Site) -> None:
    batch = 0 if site.attributes["layout"] else 1
    states = [(position, batch) for position in (5, 6) if site.has(position)]
    site.unify((0, 2), (1, 2))
    site.unify((0, batch), *states, *[(4, 0)] * site.has(4))
    for position, _ in states:
        site.unify((position, 2), (2, 2))
        site.unify((position, 1 - batch), (2, 0))
