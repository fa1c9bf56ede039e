"""The passes, in their order, from an imported graph to a program of tasks."""

from collections.abc import Callable
from functools import partial

from tunecli.graph.emptiness import with_work
from tunecli.graph.exactness import exact_values
from tunecli.graph.limits import check_memory, check_task_fits
from tunecli.graph.lowering import lower
from tunecli.graph.lowering.concatenations import join_concatenations
from tunecli.graph.lowering.fused_matmuls import join_matmuls
from tunecli.graph.lowering.kept_cache import keep_cache
from tunecli.graph.lowering.separable import join_separable_convolutions
from tunecli.graph.nodes import Graph
from tunecli.graph.passes.activations import recognise_activations
from tunecli.graph.passes.attention import fuse_attention
from tunecli.graph.passes.bfloat16 import widen_bfloat16
from tunecli.graph.passes.blockwise import make_blockwise_tasks
from tunecli.graph.passes.cache import fuse_caches
from tunecli.graph.passes.channel_gates import fuse_channel_gates
from tunecli.graph.passes.duplicates import merge_duplicates
from tunecli.graph.passes.epilogues import fuse_epilogues
from tunecli.graph.passes.experts import expand_experts
from tunecli.graph.passes.norms import recognise_norms
from tunecli.graph.passes.other_products import make_other_tasks
from tunecli.graph.passes.padding import absorb_padding
from tunecli.graph.passes.precision import widen_tasks
from tunecli.graph.passes.products import unify_products
from tunecli.graph.passes.short_weights import shorten_weights
from tunecli.graph.passes.siblings import merge_sibling_matmuls
from tunecli.graph.passes.simplify import simplify
from tunecli.graph.passes.skip_sums import narrow_skip_sums
from tunecli.graph.passes.stretches import raise_stretches
from tunecli.graph.passes.tasks import make_tasks
from tunecli.graph.passes.transposed_convolution import rewrite_transposed_convolutions
from tunecli.graph.precision.bare_products import make_bare_tasks
from tunecli.graph.precision.integer_tasks import fuse_quantisation, make_integer_tasks
from tunecli.graph.precision.spelling import respell_quantised
from tunecli.graph.program import Program
from tunecli.targets.target import Target


def passes(target: Target) -> tuple[Callable[[Graph], None], ...]:
    return (
        # One spelling for each thing, so that the patterns need know only that one.
        partial(widen_bfloat16, target=target),
        partial(expand_experts, target=target),
        unify_products,
        *([narrow_skip_sums] if target.computes_float16 else []),
        partial(make_blockwise_tasks, target=target),
        respell_quantised,
        rewrite_transposed_convolutions,
        simplify,
        merge_duplicates,
        raise_stretches,
        # Patterns come before epilogues, which would take their first operators away.
        recognise_activations,
        recognise_norms,
        partial(fuse_attention, target=target),
        make_tasks,
        absorb_padding,
        partial(make_integer_tasks, target=target),
        partial(make_bare_tasks, target=target),
        partial(make_other_tasks, target=target),
        fuse_epilogues,
        fuse_quantisation,
        merge_sibling_matmuls,
        fuse_channel_gates,
        partial(fuse_caches, target=target),
        *([] if target.computes_float16 else [partial(widen_tasks, target=target)]),
        simplify,
        merge_duplicates,
    )


def optimise(graph: Graph, target: Target) -> Graph:
    """The graph with its heavy operators as fused nodes. The one given is left as it is."""
    graph = graph.copy()
    _run_passes(graph, target)
    shorten_weights(graph, target)
    return graph


def _run_passes(graph: Graph, target: Target) -> None:
    for run_pass in passes(target):
        run_pass(graph)
    exact = exact_values(graph)
    for node in graph.nodes:
        if node.task:
            check_task_fits(node.task)
        for body in node.bodies:
            if not exact.isdisjoint(node.outputs):
                body.exact_outputs = frozenset(body.outputs)
            _run_passes(body, target)


def prepare(graph: Graph, target: Target) -> Program:
    """The kernels that compute the graph. Raises ModelError if one cannot fit in memory."""
    program = lower(optimise(graph, target), target)
    program = join_concatenations(join_separable_convolutions(program, target), target)
    for step in program.kernels():
        check_memory(step.task.nbytes, f"The kernel for node {step.label!r}")
    return join_matmuls(with_work(keep_cache(program)), target)
