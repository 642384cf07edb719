"""Muon: two passes of our kernels, with torch's matrix products between them. See stages.py."""
