"""The hash by which a log names its model."""

import hashlib
import os


def file_hash(workload: str | bytes) -> str | None:
    """None for an operator or a built-in network."""
    if isinstance(workload, bytes):
        return hashlib.sha256(workload).hexdigest()
    if not os.path.isfile(workload):
        return None
    from tunecli.graph.loading.onnx_file import model_hash

    return model_hash(workload)
