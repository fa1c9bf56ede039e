"""Other builds of a session's model, for valid calls that its usual build does not take.

That build assumes what makes ordinary calls fast: that axes of one name are equal, that a size
which a Reshape is given is not 0, and that no rank depends on a size.
"""

import logging
from collections.abc import Mapping
from functools import lru_cache, partial
from typing import Any, TypeAlias

import numpy as np

from tunecli.errors import SizeError, TunecliError
from tunecli.runtime.inputs import bind_inputs
from tunecli.runtime.model import Model
from tunecli.session.source import Axes, SessionSource
from tunecli.targets.forks import no_fork

Shapes: TypeAlias = tuple[tuple[str, tuple[int, ...]], ...]

_logger = logging.getLogger(__name__)

_MOST_BUILDS = 4
_MOST_VERDICTS = 1024


class Rebuilds:
    def __init__(
        self, source: SessionSource, usual: Model, dims: Mapping[str, int], fed: tuple[str, ...]
    ) -> None:
        self._name, self._dims = source.name, dims
        self._declared = {
            tensor.name: usual.description["axes"][tensor.name] for tensor in usual.get_inputs()
        }
        self._takes = lru_cache(_MOST_VERDICTS)(partial(source.takes, fed))
        self._build = partial(source.compile, usual.target, {}, fed)
        self._models: tuple[Model, ...] = ()

    def model_for(self, feed: Mapping[str, Any], refusal: SizeError) -> Model:
        """Raises the usual build's refusal if the ONNX model does not take the call either."""
        shapes = tuple((name, np.shape(feed[name])) for name in self._declared)
        if not self._is_as_declared(shapes):
            raise refusal
        for model in self._models:
            if _covers(model, shapes):
                return model
        with no_fork:
            if not self._takes(shapes):
                raise refusal
            for axes in (self._like(shapes), shapes):
                try:
                    model = self._build(axes)
                except TunecliError as error:
                    _logger.debug("no build for %s: %s", axes, error)
                    continue
                if _covers(model, shapes):
                    if not self._models:
                        cause = str(refusal).rpartition("; ")[0]
                        _logger.warning(f"{self._name} is compiled again for a call: {cause}")
                    self._models = (model, *self._models)[:_MOST_BUILDS]
                    return model
        raise refusal

    def _is_as_declared(self, shapes: Shapes) -> bool:
        wanted = (
            (self._dims.get(axis, axis), size)
            for name, shape in shapes
            for axis, size in zip(self._declared[name], shape, strict=False)
        )
        # ONNX Runtime takes any array for a scalar.
        has_ranks = all(len(self._declared[name]) in (0, len(shape)) for name, shape in shapes)
        return has_ranks and all(axis == size for axis, size in wanted if isinstance(axis, int))

    def _like(self, shapes: Shapes) -> Axes:
        """Open axes for all calls like this one, with the same ones 0, 1 and equal."""
        names: dict[tuple[str, Any], str] = {}

        def axis(declared: Any, size: Any) -> int | str | None:
            if size < 2 or not isinstance(self._dims.get(declared, declared), str | None):
                return int(size)
            return declared and names.setdefault((declared, size), f"size{len(names)}")

        return tuple(
            (name, tuple(map(axis, self._declared[name] or shape, shape))) for name, shape in shapes
        )


def _covers(model: Model, shapes: Shapes) -> bool:
    try:
        bind_inputs(model.artifact.plan, {name: np.broadcast_to(0, own) for name, own in shapes})
    except TunecliError:
        return False
    return True
