"""NVIDIA GPUs: their limits, their driver, PTX, and an emulator for machines without one."""
