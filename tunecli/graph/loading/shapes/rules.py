"""The shapes of a node's outputs over open sizes, and what its inputs' sizes must satisfy.

ONNX's own inference carries an open axis through an operator that leaves it alone. These rules
are for the operators that compute with sizes, or that need two of them to be equal.
"""

from tunecli.graph.loading.shapes import agreements as agreements
from tunecli.graph.loading.shapes import counts as counts
from tunecli.graph.loading.shapes import views as views
from tunecli.graph.loading.shapes import windows as windows
from tunecli.graph.loading.shapes.site import apply_rule

__all__ = ["apply_rule"]
