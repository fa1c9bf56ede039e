"""The builder for GPU kernels, rendered for the GPU itself or for the emulator."""
