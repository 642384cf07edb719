"""The update rules. A `Rule` declares its buffers, its hyperparameters and its stages.

`rule_sets.py` says which rules each optimizer class has. `kernels.py` makes a rule of a C++ kernel,
and `lamb.py` and `muon/` are rules of several stages.
"""
