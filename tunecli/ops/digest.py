"""The hash in the name of a task that has too many details to spell out.

Libraries are keyed by these names, so the text that is hashed is a stored format.
"""

import dataclasses
import hashlib
from collections.abc import Iterator
from typing import Any

import msgspec

_ALWAYS_SPELT = {
    "Attention": "batch heads queries keys key_depth value_depth scale q_strides k_strides "
    "v_strides mask_strides causal heads_per_key zero_masked_rows dtype",
    "Separable": "expand depthwise project dtype",
    "Generic": "title sources size nests dtype heavy",
    "Conv": "batch axes in_channels out_channels groups epilogue planar_input dtype",
    "Axis": "size kernel stride pad_before pad_after dilation",
    "Epilogue": "bias residual activation parameters",
    "Operand": "name shape dtype constant",
    "Nest": "extents rank nodes index value ordered overwrites",
    "Constant": "dtype text",
    "Index": "dtype offset strides terms",
    "Load": "dtype index guard operand",
    "Checked": "dtype index guard limit",
    "Apply": "dtype function operands",
    "Reduce": "dtype function axes body",
}
"""Never add to these rows. Any other field is spelt only where it is not at its default, so a new
field leaves the names of the tasks that do not use it as they were."""


def digest(task: object) -> str:
    return hashlib.sha256(_spell(task).encode()).hexdigest()[:8]


def _spell(value: Any) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(_spell, value))}{',' * (len(value) == 1)})"
    if not isinstance(value, msgspec.Struct) and not dataclasses.is_dataclass(value):
        return repr(value)
    title = type(value).__name__
    names = _ALWAYS_SPELT.get(title, "").split()
    names += sorted(name for name in _changed_fields(value) if name not in names)
    return f"{title}({', '.join(f'{name}={_spell(getattr(value, name))}' for name in names)})"


def _changed_fields(value: Any) -> Iterator[str]:
    if isinstance(value, msgspec.Struct):
        names, defaults = value.__struct_fields__, value.__struct_defaults__
        usual = dict(zip(reversed(names), reversed(defaults), strict=False))
    else:
        usual = {field.name: field.default for field in dataclasses.fields(value)}
        names = tuple(usual)
    return (name for name in names if getattr(value, name) != usual.get(name, dataclasses.MISSING))
