"""Matmuls whose weights stream from memory straight into registers, as a decoder needs."""
