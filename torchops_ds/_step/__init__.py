"""Takes a step. plan.py says what will run and why, and execute.py runs it.

Both work on the optimizer's `Context`. The hooks of in_backward.py, and the kernels in opaque.py
and muon_op.py, end in the same two.
"""
