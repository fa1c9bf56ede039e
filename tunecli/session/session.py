"""`InferenceSession`, with the methods and the descriptions of ONNX Runtime's."""

import logging
import os
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, ClassVar

from tunecli.errors import DeviceError, InputError, SizeError, UnsupportedError, UsageError
from tunecli.runtime.inputs import TensorInfo
from tunecli.runtime.model import Model
from tunecli.runtime.termination import terminable
from tunecli.session.logs import LogPaths
from tunecli.session.options import RunOptions, SessionOptions, seeds
from tunecli.session.providers import CPU, CUDA, Providers, chosen_targets
from tunecli.session.rebuilds import Rebuilds
from tunecli.session.source import SessionSource
from tunecli.session.values import IOBinding, OrtValue, unwrapped
from tunecli.targets.cpu.cores import usable_cores
from tunecli.targets.cpu.system import require_supported
from tunecli.targets.forks import no_fork

_logger = logging.getLogger(__name__)
_MOST_SPARE_BYTES = 64 << 20
"""Of a model in memory that is kept in case a call needs another build."""
_GETTERS = {
    "providers": "get_providers",
    "provider_options": "get_provider_options",
    "inputs_meta": "get_inputs",
    "outputs_meta": "get_outputs",
    "overridable_initializers": "get_overridable_initializers",
    "model_meta": "get_modelmeta",
    "session_options": "get_session_options",
}


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None] = field(hash=False)
    """An open axis has its name, or None if it has none."""


@dataclass
class ModelMetadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


class InferenceSession:
    """An ONNX model, compiled with the library's configs and kept in the cache, or a `.tcm` file.

    Any number of threads may call it at once.
    """

    default_records: ClassVar[LogPaths] = ()
    """Those of `patch_onnxruntime`, where tunecli stands in for the whole package."""

    def __init__(
        self,
        path_or_bytes: Any,
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        records: LogPaths | None = None,
        **settings: Any,
    ) -> None:
        """`records` are logs. They give configs, and a precision if they name this model.

        `settings`, such as `disabled_optimizers`, concern ONNX Runtime's insides.
        """
        require_supported()
        if not isinstance(sess_options, SessionOptions | None):
            raise UsageError(
                f"the second argument is a tunecli.SessionOptions, not a "
                f"{type(sess_options).__name__}; give providers by name, as in providers=[...]"
            )
        self._sess_options = options = sess_options or SessionOptions()
        self._dims = dict(options.dims)
        self._threads = min(max(int(options.intra_op_num_threads), 0), usable_cores())
        if options.enable_profiling:
            _logger.warning("enable_profiling writes nothing; session.model.profile(feed) does")
        if options.optimized_model_filepath:
            _logger.warning("optimized_model_filepath is not written; tunecli has its own cache")
        source = path_or_bytes
        if not isinstance(source, SessionSource):
            source = SessionSource(source, self.default_records if records is None else records)
        if seeds and source.draws_random_numbers():
            _logger.warning(
                f"set_seed does not reach {source.name}; "
                "to repeat its random numbers, give its nodes a `seed` attribute"
            )
        self._model_path = source.path and str(source.path)
        self._source: SessionSource | None = source
        self._compiled = source.compiled
        self._open(source, providers, provider_options)
        is_needed = self._defaults or CUDA in self.get_providers()
        if source.bytes_held > (0 if source.compiled else _MOST_SPARE_BYTES) and not is_needed:
            self._source = None  # Its bytes would hold a second copy of the weights.

    @cached_property
    def model(self) -> Model:
        """The compiled model, for `tasks`, `fallback_ops`, `profile` and `save`.

        A subclass may use the name for something else.
        """
        return self._models[()]

    def __getattr__(self, name: str) -> Any:
        """The private names of ONNX Runtime's session that libraries read."""
        if name == "_sess":
            return weakref.proxy(self)
        if getter := _GETTERS.get(name.removeprefix("_")):
            return getattr(InferenceSession, getter)(self)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def run(
        self,
        output_names: Iterable[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        if run_options is not None:
            with terminable(lambda: run_options.terminate):
                return InferenceSession.run(self, output_names, input_feed)
        if not isinstance(input_feed, (dict, Mapping)):
            return self._models[()].run(output_names, input_feed)  # It says what is wrong.
        return self._run(output_names, unwrapped(input_feed))

    def run_with_ort_values(
        self,
        output_names: Iterable[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        return list(map(OrtValue, self.run(output_names, input_dict_ort_values, run_options)))

    def run_async(
        self,
        output_names: Iterable[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """`callback(results, user_data, error)` is called on another thread. No error is ""."""
        names, feed = output_names and list(output_names), dict(input_feed)
        call_later(lambda: self.run(names, feed, run_options), callback, user_data)

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        with terminable(lambda: run_options is not None and run_options.terminate):
            iobinding.fill(self._run)

    def get_inputs(self) -> list[NodeArg]:
        return [NodeArg(each.name, each.type, each.shape.copy()) for each in self._tensors[0]]

    def get_outputs(self) -> list[NodeArg]:
        return [NodeArg(each.name, each.type, each.shape.copy()) for each in self._tensors[1]]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that have a default."""
        return [
            self._described(TensorInfo(name, one["shape"], one["dtype"]), as_declared=True)
            for name, one in self._defaults.items()
        ]

    def get_modelmeta(self) -> ModelMetadata:
        said = self._models[()].description
        texts = ("producer_name", "graph_name", "graph_description", "domain", "description")
        return ModelMetadata(
            **{name: said.get(name, "") for name in texts},
            version=said.get("version", 0),
            custom_metadata_map=dict(said.get("custom_metadata", {})),
        )

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return list(dict.fromkeys((self._models[()].target.provider, CPU)))

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {name: {} for name in self.get_providers()}

    def set_providers(
        self,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        if self._source is not None:
            self._open(self._source, providers, provider_options)
        elif CUDA in chosen_targets(providers, provider_options, self._threads):
            raise UsageError("this session no longer has its model's bytes; start one for the GPU")

    def enable_fallback(self) -> None:
        """It concerns a provider that fails in the middle of a run, which here is an error."""

    disable_fallback = enable_fallback

    def end_profiling(self) -> str:
        """No profile is written, and so there is no path to give."""
        return ""

    def _open(
        self, source: SessionSource, providers: Providers | None, options: Sequence[Any] | None
    ) -> None:
        targets, model = chosen_targets(providers, options, self._threads), None
        with no_fork:
            if source.compiled:
                model = source.load(self._threads or None)
            elif CUDA in targets:
                try:
                    model = source.compile(targets[CUDA], self._dims)
                except (UnsupportedError, DeviceError) as error:
                    _logger.warning(f"the model runs on the CPU, as the GPU cannot: {error}")
            model = model or source.compile(targets[CPU], self._dims)
        if "_models" in vars(self) and vars(self).get("model") is self._models[()]:
            del self.model
        self._models: dict[tuple[str, ...], Model] = {(): model}
        """By the inputs with a default that a call feeds."""
        self._rebuilds: dict[tuple[str, ...], Rebuilds] = {}
        self._defaults: Mapping[str, Any] = model.description.get("defaults", {})
        self._tensors = (
            [self._described(tensor, not self._compiled) for tensor in model.get_inputs()],
            [self._described(tensor, as_declared=False) for tensor in model.get_outputs()],
        )
        """Its inputs and its outputs, for which many programs ask before every call."""

    def _run(self, names: Iterable[str] | None, feed: Any, outputs: Any = None) -> list[Any]:
        fed = tuple([name for name in self._defaults if name in feed]) if self._defaults else ()
        model = self._models.get(fed) or self._with_fed(fed)
        try:
            return model.run(names, feed, outputs=outputs)
        except SizeError as refusal:
            if self._compiled or self._source is None:
                raise
            if fed not in self._rebuilds:
                self._rebuilds[fed] = Rebuilds(self._source, model, self._dims, fed)
            model = self._rebuilds[fed].model_for(feed, refusal)
        return model.run(names, feed, outputs=outputs)

    def _with_fed(self, fed: tuple[str, ...]) -> Model:
        """A default is compiled in as a constant, so feeding it takes a build of its own."""
        if self._compiled or self._source is None:
            raise InputError(
                f"the default of input {fed[0]!r} is compiled into this model; "
                "make the session from the ONNX file to feed it"
            )
        with no_fork:
            if fed not in self._models:
                self._models[fed] = self._source.compile(self._models[()].target, self._dims, fed)
        return self._models[fed]

    def _described(self, tensor: TensorInfo, as_declared: bool) -> NodeArg:
        """Sizes that the compiler has worked out are given too, unless `as_declared`."""
        described = self._models[()].description.get("axes", {})
        declared = described.get(tensor.name)
        if tensor.shape is None or (as_declared and declared is not None):
            shape = [self._dims.get(axis, axis) for axis in declared or ()]
        else:
            names = {axis for axes in described.values() for axis in axes or ()}
            shape = [one if isinstance(one, int) or one in names else None for one in tensor.shape]
        kind = self._models[()].description.get("types", {}).get(tensor.name, tensor.type)
        return NodeArg(tensor.name, kind, shape)


def call_later(
    run: Callable[[], list[Any]], callback: Callable[[list[Any], Any, str], object], user_data: Any
) -> None:
    def run_and_call() -> None:
        try:
            results, message = run(), ""
        except Exception as error:
            results, message = [], str(error) or repr(error)
        try:
            callback(results, user_data, message)
        except Exception:
            _logger.exception("the callback of run_async raised")

    _callers(os.getpid()).submit(run_and_call)


@cache
def _callers(process: int) -> ThreadPoolExecutor:
    """The threads of `run_async`. A forked child has none of its parent's, and gets its own."""
    return ThreadPoolExecutor(usable_cores(), "tunecli")
