"""Operators that are rewritten as simpler ones."""
