"""The session of a patched ONNX Runtime: tunecli's where that is safe, and otherwise its own.

It is a subclass of ONNX Runtime's, whose half is only set up once something needs it: a model or a
call that tunecli declines, or a private attribute.
"""

import logging
import os
import warnings
import weakref
from abc import ABCMeta
from collections.abc import Callable, Mapping
from functools import cache, wraps
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from onnxruntime.capi import onnxruntime_inference_collection as original

from tunecli.errors import UnsupportedError, cause_of
from tunecli.runtime.outputs import filled_output
from tunecli.runtime.termination import terminable
from tunecli.session import session as own
from tunecli.session import values
from tunecli.session.options import SessionOptions
from tunecli.session.providers import CPU
from tunecli.session.source import SessionSource
from tunecli.targets.forks import no_fork

logs: list[Path] = []

_logger = logging.getLogger(__name__)
_NO_ACCELERATORS = (CPU, "AzureExecutionProvider")
"""The second is in every CPU build, and runs nothing but calls to a remote service."""
_BEYOND_TUNECLI = (
    "add_initializer",
    "add_external_initializers",
    "add_external_initializers_from_files_in_memory",
    "register_custom_ops_library",
    "add_provider",
    "add_provider_for_devices",
    "set_provider_selection_policy",
    "set_provider_selection_policy_delegate",
)
_OVERRIDE = "add_free_dimension_override_by_name"
_OWN_ATTRIBUTES = (
    "model",
    "_providers",
    "_provider_options",
    "_inputs_meta",
    "_outputs_meta",
    "_overridable_initializers",
    "_model_meta",
)

_calls_on: weakref.WeakKeyDictionary[Any, list[tuple[str, tuple[Any, ...]]]]
_calls_on = weakref.WeakKeyDictionary()
"""What a program has asked of each of its options, which ONNX Runtime offers no way to read."""
_seeds: list[int] = []


class InferenceSession(original.InferenceSession):  # type: ignore[misc]
    _tunecli: own.InferenceSession | None = None
    """None where the model stays on ONNX Runtime."""
    _tunecli_deferred: Callable[["InferenceSession"], None] | None = None

    def __init__(
        self,
        path_or_bytes: Any,
        sess_options: Any = None,
        providers: Any = None,
        provider_options: Any = None,
        **settings: Any,
    ) -> None:
        is_path = isinstance(path_or_bytes, str | os.PathLike)
        path = os.fspath(path_or_bytes) if is_path else None
        self._tunecli_name = os.fsdecode(path) if path else "a model in memory"
        arguments = sess_options, providers, provider_options
        try:
            self._tunecli = _own_session(path_or_bytes, sess_options, providers)
        except Exception as error:  # Not even a fault in tunecli may break the program.
            self._tunecli = None
            cause = _cause(error)
        if self._tunecli is None:
            super().__init__(path_or_bytes, *arguments, **settings)
            _say(f"{self._tunecli_name} stays on ONNX Runtime: {cause}")
            return
        self._model_path, self._model_bytes = path, None if is_path else path_or_bytes
        self._sess_options = sess_options or onnxruntime.SessionOptions()
        model = os.path.abspath(path) if path else path_or_bytes
        self._tunecli_deferred = lambda session: original.InferenceSession.__init__(
            session, model, *arguments, **settings
        )

    def __getattr__(self, name: str) -> Any:
        if self._tunecli is not None and name in _OWN_ATTRIBUTES:
            return getattr(self._tunecli, name)
        if self._tunecli_deferred and name in _private_attributes():
            return getattr(self._with_onnx_runtime(), name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def run(self, output_names: Any, input_feed: Any, run_options: Any = None) -> Any:
        if self._tunecli is None:
            return super().run(output_names, input_feed, run_options)
        return self._serve(output_names, input_feed, run_options)

    def run_with_ort_values(
        self, output_names: Any, input_dict_ort_values: Any, run_options: Any = None
    ) -> Any:
        if self._tunecli is None:
            return super().run_with_ort_values(output_names, input_dict_ort_values, run_options)
        return list(map(_ort_value, self._serve(output_names, input_dict_ort_values, run_options)))

    def run_async(
        self,
        output_names: Any,
        input_feed: Any,
        callback: Any,
        user_data: Any,
        run_options: Any = None,
    ) -> Any:
        if self._tunecli is None:
            return super().run_async(output_names, input_feed, callback, user_data, run_options)
        names, feed = output_names and list(output_names), dict(input_feed)
        return own.call_later(lambda: self._serve(names, feed, run_options), callback, user_data)

    def io_binding(self) -> Any:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: Any, run_options: Any = None) -> None:
        if not isinstance(iobinding, _OwnBinding):
            super().run_with_iobinding(iobinding, run_options)
            return
        iobinding.fill(lambda names, feed, outputs: self._serve(names, feed, run_options, outputs))

    def get_inputs(self) -> Any:
        return self._engine().get_inputs()

    def get_outputs(self) -> Any:
        return self._engine().get_outputs()

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        if self._tunecli is not None:
            if (accelerator := _accelerator(providers)) is None:
                return
            self._with_onnx_runtime()._tunecli = None
            _say(f"{self._tunecli_name} moves to ONNX Runtime: the program asks for {accelerator}")
        super().set_providers(providers, provider_options)

    def enable_fallback(self) -> None:
        self._engine().enable_fallback()

    def end_profiling(self) -> Any:
        return self._engine().end_profiling()

    def _engine(self) -> Any:
        return self._tunecli or super()

    def _serve(
        self, names: Any, feed: Any, run_options: Any, outputs: Mapping[str, Any] | None = None
    ) -> Any:
        """A call that tunecli refuses gets ONNX Runtime's answer, or else ONNX Runtime's error."""
        cause = "it has a LoRA adapter"
        if self._tunecli is not None and not (run_options and run_options in _calls_on):
            try:
                arrays = {name: _array(value) for name, value in feed.items()}
                if run_options is None:
                    return self._tunecli._run(names, arrays, outputs=outputs)
                with terminable(lambda: run_options.terminate):
                    return self._tunecli._run(names, arrays, outputs=outputs)
            except Exception as error:
                cause = _cause(error)
        results = original.InferenceSession.run(self._with_onnx_runtime(), names, feed, run_options)
        _say_once(self._tunecli_name, f"ONNX Runtime runs a call of {self._tunecli_name}: {cause}")
        if not outputs:
            return results
        return [filled_output(name, outputs, got) for name, got in zip(names, results, strict=True)]

    def _with_onnx_runtime(self) -> "InferenceSession":
        with no_fork:
            if set_up := self._tunecli_deferred:
                self._tunecli_deferred = None
                try:
                    set_up(self)
                except BaseException:
                    self._tunecli_deferred = set_up
                    raise
        return self


class IOBinding(original.IOBinding, metaclass=ABCMeta):  # type: ignore[misc]
    def __new__(cls, session: Any) -> Any:
        if isinstance(session, InferenceSession) and session._tunecli is not None:
            return _OwnBinding(session._tunecli)
        return super().__new__(cls)


@IOBinding.register
class _OwnBinding(values.IOBinding):
    """It takes and gives ONNX Runtime's values, which the program may hand to any session."""

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        self.bind_cpu_input(name, _array(ortvalue))

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        super().bind_ortvalue_output(name, values.OrtValue(_array(ortvalue)))

    def get_outputs(self) -> list[Any]:
        return [_ort_value(value.numpy()) for value in super().get_outputs()]


def _own_session(model: Any, options: Any, providers: Any) -> own.InferenceSession:
    """Raises, with the reason, for a session that must stay on ONNX Runtime."""
    if accelerator := _accelerator(providers):
        raise UnsupportedError(f"the program asks for {accelerator}")
    own_options = SessionOptions()
    if options is not None:
        if options.enable_profiling or options.optimized_model_filepath:
            raise UnsupportedError("the program asks it for a profile or an optimised model")
        own_options.intra_op_num_threads = options.intra_op_num_threads
        for method, arguments in _calls_on.get(options, ()):
            if method != _OVERRIDE:
                raise UnsupportedError(f"the program calls {method}")
            own_options.add_free_dimension_override_by_name(*arguments)
    source = SessionSource(model, logs)
    if _seeds and source.draws_random_numbers():
        raise UnsupportedError("the program sets the seed of its random numbers")
    if cause := source.declined:
        raise UnsupportedError(cause)
    speedups = [speedup for run in source.runs if (speedup := run.speedup_over_onnx_runtime)]
    if speedups and speedups[-1] < 1:
        raise UnsupportedError(f"the log measured tunecli at {speedups[-1]:.2f} times its speed")
    # An operator without generated code is slow, so such a model is taken only once it is tuned.
    source.fallback = bool(source.runs)
    session = own.InferenceSession(source, own_options)
    if session.model.artifact.plan.cache:
        # A decoder's presents are read-only, and optimum only hands them back through PyTorch.
        warnings.filterwarnings("ignore", "The given NumPy array is not writable", UserWarning)
    return session


def _accelerator(providers: Any) -> str | None:
    """The provider that ONNX Runtime would try first, unless it is the CPU's."""
    available = onnxruntime.get_available_providers()
    for provider in providers or ():
        name = provider if isinstance(provider, str) else provider[0]
        if name == CPU:
            break
        if name in available and name not in _NO_ACCELERATORS:
            return name
    return None


def _array(value: Any) -> Any:
    """ONNX Runtime's value shares its memory with the array."""
    return value.numpy() if isinstance(value, original.OrtValue) else value


def _ort_value(array: Any) -> Any:
    return original.OrtValue.ortvalue_from_numpy(np.require(array, requirements=["C", "W"]))


@cache
def _private_attributes() -> set[str]:
    """Those that ONNX Runtime's methods use, as against one that a program merely probes for."""
    classes = original.InferenceSession.__mro__
    methods = (method for base in classes for method in vars(base).values())
    codes = (method.__code__ for method in methods if hasattr(method, "__code__"))
    return {name for code in codes for name in code.co_names if name[:1] == "_" != name[1:2]}


def _cause(error: Exception) -> str:
    _logger.debug("tunecli declines", exc_info=error)
    return cause_of(error)


_said: set[str] = set()


def _say(message: str) -> None:
    _say_once(message, message)


def _say_once(subject: str, message: str) -> None:
    if subject not in _said:
        _said.add(subject)
        _logger.warning(f"tunecli: {message}")


def _note_calls(owner: Any, method: str) -> None:
    if (call := getattr(owner, method, None)) is None:
        return  # It came with a later release.

    @wraps(call)
    def noting(self: Any, *arguments: Any, **named: Any) -> Any:
        result = call(self, *arguments, **named)
        _calls_on.setdefault(self, []).append((method, (*arguments, *named.values())))
        return result

    setattr(owner, method, noting)


def _set_seed(seed: int, set_seed: Callable[[int], None] = onnxruntime.set_seed) -> None:
    set_seed(seed)
    _seeds[:] = [seed]


for _method in (*_BEYOND_TUNECLI, _OVERRIDE):
    _note_calls(onnxruntime.SessionOptions, _method)
_note_calls(onnxruntime.RunOptions, "add_active_adapter")
onnxruntime.set_seed = _set_seed
