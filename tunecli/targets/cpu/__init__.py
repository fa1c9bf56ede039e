"""Detect a CPU, compile for it, load the code and run it on a thread pool."""
