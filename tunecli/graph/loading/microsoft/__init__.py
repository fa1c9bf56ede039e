"""ONNX Runtime's own operators, which its optimiser and quantiser write, as standard ones."""

from tunecli.graph.loading.microsoft import attention as attention
from tunecli.graph.loading.microsoft import blockwise as blockwise
from tunecli.graph.loading.microsoft import experts as experts
from tunecli.graph.loading.microsoft import fused as fused
from tunecli.graph.loading.microsoft import grouped_attention as grouped_attention
from tunecli.graph.loading.microsoft import quantised as quantised
from tunecli.graph.loading.microsoft import states as states
from tunecli.graph.loading.microsoft.rewrites import is_rewritten, rewrite

__all__ = ["is_rewritten", "rewrite"]
