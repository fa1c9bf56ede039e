"""A program and its configs become an artifact."""
