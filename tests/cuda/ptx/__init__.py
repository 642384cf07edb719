"""Runs the PTX that nvcc emits on the CPU, behind the real launch.cu. See docs/cuda.md."""
