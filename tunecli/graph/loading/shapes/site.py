"""The table of shape rules, and what a rule is given."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, TypeAlias

from tunecli.errors import ModelError
from tunecli.graph.loading.emitter import Emitter
from tunecli.graph.loading.shapes.arithmetic import holds_sizes
from tunecli.graph.loading.shapes.broadcasting import broadcast_condition, may_be_one
from tunecli.graph.loading.shapes.data_dependent import elements, respelt, settled, stretched
from tunecli.graph.nodes import Node
from tunecli.graph.semantics.protos import describe
from tunecli.graph.semantics.shape_inference import misfit
from tunecli.ops.task import Shape
from tunecli.sizes import MOST_SIZE, bounds, symbols_in
from tunecli.sizes import typical as typical_size

Place: TypeAlias = tuple[int, int]
"""An input's position, and one of its axes."""


class UnknowableError(Exception):
    """A rule cannot give the shape, for want of an operand such as the axes."""


class Site:
    """One node whose inputs all have a known rank. A rule may give it other inputs."""

    def __init__(self, node: Node, emitter: Emitter) -> None:
        self.node, self.emitter, self.graph = node, emitter, emitter.graph
        self.assume, self.attributes = emitter.block.assume, node.attributes

    def has(self, position: int) -> bool:
        return bool(self.node.input(position))

    def shape(self, position: int = 0) -> Shape:
        return self.graph.shape(self.node.inputs[position])

    def axis(self, axis: int, rank: int | None = None) -> int:
        """An axis counted from the front, by default of the first input."""
        rank = len(self.shape()) if rank is None else rank
        if not -rank <= axis < rank:
            raise self.misfit(f"it has no axis {axis}")
        return axis % rank

    def numbers(self, position: int) -> list[Any] | None:
        """An operand that must be a constant, or None where it was left out."""
        if not self.has(position):
            return None
        if (array := self.graph.constants.get(self.node.inputs[position])) is None:
            raise UnknowableError
        return list(array.ravel().tolist())

    def sizes(self, position: int, clipped: bool = False) -> list[int]:
        """An operand's elements, read when the model runs if they must be."""
        value = self.node.inputs[position]
        if not holds_sizes(self.graph, value):
            return self.numbers(position) or []
        sizes = elements(self.emitter, self.node, value, clipped)
        if self.graph.known(value) is None:
            self.give(position, self.emitter.constant(sizes, self.graph.types[value].dtype))
        return sizes

    def give(self, position: int, value: str) -> None:
        inputs = [self.node.input(at) for at in range(max(position + 1, len(self.node.inputs)))]
        inputs[position] = value
        self.node = replace(self.node, inputs=tuple(inputs))

    def emit(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        return self.emitter.emit(self.node, op_type, *inputs, **attributes)

    def settled(self, size: int) -> int:
        return settled(self.emitter, self.node, size)

    def counted(self, most: int) -> int:
        """A size that the node itself finds when it runs."""
        limit = min(max(bounds(most)[1], 1), MOST_SIZE)
        symbol = self.emitter.new_symbol(self.node.name, 0, limit, typical_size(most) // 2 + 1)
        self.node = replace(self.node, binds=(*self.node.binds, symbol))
        self.assume.note(symbol.size, most)
        return symbol.size

    def at_most(self, left: int, right: int, what: str) -> None:
        if not self.assume.at_most(left, right, f"{describe(self.node)} needs {what}"):
            raise self.misfit(f"it needs {what}")

    def equal(self, left: int, right: int, what: str) -> None:
        if not self.assume.equal(left, right, f"{describe(self.node)} needs {what}"):
            raise self.misfit(f"it needs {what}, and they are {left} and {right}")

    def unify(self, *places: Place, size: int | None = None) -> int:
        """Assume that these axes are equal, and give the inputs one spelling of their size."""
        own = self.sizes_at(places)
        if size is None:
            size = min(own, key=_complexity) if len(set(own)) > 1 else own[0]
        for (position, axis), found in zip(places, own, strict=True):
            if found != size:
                self.equal(found, size, "equal axes")
                shape = list(self.shape(position))
                shape[axis] = size
                value = self.node.inputs[position]
                self.give(position, respelt(self.emitter, self.node, value, tuple(shape)))
        return size

    def broadcast(self, positions: Sequence[int], skipped: int = 0, onto: Shape = ()) -> Shape:
        """What the inputs broadcast to, but for their last axes. That must be `onto`, if given."""
        given = [position for position in positions if self.has(position)]
        rank = len(onto) or max(len(self.shape(position)) for position in given)
        axes = [
            [(position, axis) for position in given if len(self.shape(position)) >= -axis]
            for axis in range(-rank, -skipped)
        ]
        sizes = onto or [self.common(self.sizes_at(places)) for places in axes]
        self.stretch({place: size for at, size in zip(axes, sizes, strict=True) for place in at})
        return tuple(sizes)

    def sizes_at(self, places: Iterable[Place]) -> list[int]:
        return [self.shape(position)[axis] for position, axis in places]

    def common(self, sizes: Sequence[int]) -> int:
        """The size that these broadcast to, if `fits` holds for each."""
        wide, broadcasts = set(sizes) - {1}, self.emitter.broadcasts
        if len(wide) < 2:
            return next(iter(wide), 1)
        atoms = dict.fromkeys(chain.from_iterable(broadcasts.atoms(n) for n in sizes if n != 1))
        distinct: list[int] = []
        for atom in sorted(atoms, key=_complexity):
            twins = (other for other in distinct if broadcasts.are_equal(self.assume, other, atom))
            if (twin := next(twins, None)) is None:
                distinct.append(atom)
            else:
                self.equal(atom, twin, "equal axes")
        return broadcasts.result(sorted(broadcasts.deciding(self.assume, distinct), key=str))

    def fits(self, size: int, result: int) -> bool:
        """Assume that a size broadcasts to another. False if it is then just the same."""
        if size in (1, result):
            return False
        is_firm = result == 1 or not may_be_one(self.assume, size)
        if is_firm or self.emitter.broadcasts.are_equal(self.assume, size, result):
            self.equal(size, result, "equal axes")
            return False
        if (key := ("fits", size, result)) not in self.emitter.block.seen:
            broadcasts = self.emitter.broadcasts
            own = broadcasts.atoms(size)
            others = [atom for atom in broadcasts.atoms(result) if atom not in own]
            first, second = (" and ".join(map(str, atoms)) for atoms in (own, others))
            reason = f"{describe(self.node)} needs {first} to be 1 or to equal {second or result}"
            self.assume.add(broadcast_condition(size, result, reason))
            self.emitter.block.seen[key] = True
            broadcasts.stretched.append((size, result))
        return True

    def stretch(self, sizes: Mapping[Place, int]) -> None:
        """Give the inputs these sizes, but along an axis that is 1 in every call."""
        for position in dict.fromkeys(position for position, _ in sizes):
            equal, whole = list(self.shape(position)), list(self.shape(position))
            for (owner, axis), size in sizes.items():
                if owner == position and equal[axis] != 1:
                    equal[axis] = equal[axis] if self.fits(equal[axis], size) else size
                    whole[axis] = size
            value = respelt(self.emitter, self.node, self.node.inputs[position], tuple(equal))
            self.give(position, stretched(self.emitter, self.node, value, tuple(whole)))

    def misfit(self, problem: str) -> ModelError:
        return misfit(self.node, self.graph, problem)


Rule: TypeAlias = Callable[[Site], Sequence[Shape] | None]
"""Gives the outputs' shapes, or None to leave them to ONNX's inference."""

_RULES: dict[str, tuple[Rule, bool]] = {}


def shapes(*op_types: str, always: bool = False) -> Callable[[Rule], Rule]:
    """Registers a rule. It is `always` applied where ONNX's inference is wrong or has no answer."""

    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(op_types, (rule, always)))
        return rule

    return register


def apply_rule(node: Node, emitter: Emitter, inferred: bool) -> tuple[Node, Sequence[Shape] | None]:
    """The node as it is to run, and its shapes. `inferred` says that ONNX has found them all."""
    graph = emitter.graph
    rule, always = _RULES.get("" if node.domain else node.op_type, (None, False))
    known = [graph.types[name].shape for name in node.reads]
    if rule is None or None in known:
        return node, None
    is_fixed = all(isinstance(size, int) for shape in known for size in shape or ())
    if inferred and is_fixed and not always and graph.sizes.keys().isdisjoint(node.reads):
        return node, None
    site = Site(node, emitter)
    try:
        found = rule(site)
    except UnknowableError:
        return site.node, None
    except IndexError as error:
        raise site.misfit("an input or an attribute has too few axes or values") from error
    for size in (size for shape in found or () for size in shape if not isinstance(size, int)):
        site.at_most(0, size, "sizes that are not negative")
    return site.node, found


def _complexity(size: int) -> tuple[int, int]:
    return len(symbols_in(size)), 0 if isinstance(size, int) else str(size).count("(")
