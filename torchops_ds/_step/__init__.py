"""Takes a step. execute.py does so in eager mode, and tracing.py puts one into a graph.

Both work on the optimizer's `Context`. The hooks of in_backward.py, and the kernels in
graph_ops.py, end in execute.py too.
"""
