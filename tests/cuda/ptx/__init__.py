"""Runs the PTX that nvcc emitted on the CPU. See docs/reference/kernels.md."""
