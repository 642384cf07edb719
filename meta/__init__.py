"""Fake kernels: what each op would refuse and return, without data."""
