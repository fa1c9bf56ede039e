"""ONNX Runtime's own operators, which its optimiser and quantiser write, as standard ones."""

from tunecli.graph.loading.microsoft.rewrites import is_rewritten, rewrite

__all__ = ["is_rewritten", "rewrite"]
