"""Matmul by weights that are quantised in blocks."""
