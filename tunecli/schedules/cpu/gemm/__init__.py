"""Matmuls and direct convolutions, as GEMMs over register tiles."""
