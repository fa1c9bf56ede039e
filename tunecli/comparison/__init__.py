"""Compare models' outputs and latency."""
