"""A graph plus configs becomes a compiled model."""
