"""The header of a model's C export. Names from the model never become code."""

import math
import re
from collections.abc import Mapping
from string import Template

from tunecli.artifact.plan import HostBuffer, Plan
from tunecli.c_export.entry_points import Status
from tunecli.ops.task import numpy_type
from tunecli.targets.target import CpuTarget

_LONGEST_IDENTIFIER = 48

_HEADER = Template("""\
/* A model compiled by tunecli for ${architecture}, with these instruction sets:
 * ${features}
 * Link its object file with -lpthread -lm, or link its shared library. */
#ifndef TUNECLI_${NAME}_H
#define TUNECLI_${NAME}_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#ifndef TUNECLI_TYPES
#define TUNECLI_TYPES
/* An input or an output: dense, row-major, in the ONNX model's own layout. */
typedef struct {
    const char *name;
    const char *dtype; /* NumPy's name */
    const char *shape; /* such as "1x3x224x224", or "[batch]x384" with an open axis */
    size_t bytes;      /* 0 with an open axis */
} tunecli_tensor;

enum {
${statuses}
};
#endif

#define ${NAME}_THREADS ${threads}

${inputs}

${outputs}

typedef struct ${name}_instance ${name}_instance;

/* TUNECLI_OK, or TUNECLI_WRONG_CPU where this CPU lacks one of the instruction sets above. */
int ${name}_check_cpu(void);

/* Checks the CPU, reads the weights file that was exported with this header, and starts the
 * threads. `threads` is 0 for ${NAME}_THREADS, which is also the most. On failure *model is NULL.
 * An instance serves one thread at a time. */
int ${name}_create(${name}_instance **model, const char *weights_path, int threads);

/* Another instance, for another thread. It shares the weights and may outlive `model`. */
int ${name}_create_context(${name}_instance **context, const ${name}_instance *model, int threads);

/* Gives each input's axes, for the runs that follow. Only a model with open axes needs it. */
int ${name}_set_shapes(${name}_instance *model, const int64_t *const shapes[]);

/* Fills the outputs, which must not overlap each other or the inputs. Buffers need the alignment
 * of their elements, and are fastest on 64 bytes. An output whose shape depends on the data is
 * kept in the instance until its next run, and its entry in `outputs` is not used. */
int ${name}_run(${name}_instance *model, const void *const inputs[], void *const outputs[]);

/* An output's rank and axes, and its size. They are known after set_shapes, or where they depend
 * on the data, after run. */
int ${name}_output_shape(const ${name}_instance *model, int output, const int64_t **shape);
size_t ${name}_output_bytes(const ${name}_instance *model, int output);

/* Where the last run left an output: in the caller's buffer, or in the instance. */
const void *${name}_output_data(const ${name}_instance *model, int output);

/* Why the last set_shapes or run failed, naming the axis or the node. The instance stays usable. */
const char *${name}_error(const ${name}_instance *model);

/* Joins the threads and frees the memory. NULL is allowed. */
void ${name}_destroy(${name}_instance *model);

#ifdef __cplusplus
}
#endif
#endif
""")


def identifier(text: str) -> str:
    """Lower-case letters, digits and single underscores, in ASCII. It may be empty."""
    return "_".join(re.findall(r"[a-z0-9]+", text.lower()))[:_LONGEST_IDENTIFIER].rstrip("_")


def header_text(plan: Plan, target: CpuTarget, prefix: str) -> str:
    inputs = {name: plan.buffers[name] for name in plan.inputs}
    outputs = {name: plan.buffers[buffer] for name, buffer in plan.outputs.items()}
    statuses = [f"    TUNECLI_{status.name} = {status.value}" for status in Status]
    return _HEADER.substitute(
        name=prefix,
        NAME=prefix.upper(),
        architecture=target.architecture,
        features=" ".join(target.features),
        threads=target.threads,
        statuses=",\n".join(statuses),
        inputs=_tensors(prefix, "input", inputs),
        outputs=_tensors(prefix, "output", outputs),
    )


def _tensors(prefix: str, role: str, buffers: Mapping[str, HostBuffer]) -> str:
    """A constant for each tensor's position, their count, and a table that describes them."""
    stem = f"{prefix}_{role}".upper()
    constants: list[str] = []
    rows = []
    for position, (name, buffer) in enumerate(buffers.items()):
        constant = f"{stem}_{identifier(name).upper() or position}"
        while constant in (*constants, f"{stem}_COUNT"):
            constant += f"_{position}"
        constants.append(constant)
        assert buffer.shape is not None
        fixed = all(isinstance(axis, int) for axis in buffer.shape)
        size = math.prod(buffer.shape) * numpy_type(buffer.dtype).itemsize if fixed else 0
        axes = (str(axis) if isinstance(axis, int) else f"[{axis}]" for axis in buffer.shape)
        texts = (name, buffer.dtype, "x".join(axes))
        rows.append(f"    {{{', '.join(map(_literal, texts))}, {size}}},")
    return "\n".join(
        [
            "enum {",
            *(f"    {constant}," for constant in constants),
            f"    {stem}_COUNT",
            "};",
            f"static const tunecli_tensor {prefix}_{role}s[{stem}_COUNT + 1] = {{",
            *rows,
            "    {NULL, NULL, NULL, 0}",
            "};",
        ]
    )


def _literal(text: str) -> str:
    """A C string. Octal escapes end after three digits, where hexadecimal ones would run on."""
    plain = re.compile(r"[][A-Za-z0-9_.:/ +-]")
    spelt = (chr(byte) if plain.match(chr(byte)) else f"\\{byte:03o}" for byte in text.encode())
    return f'"{"".join(spelt)}"'
