"""The update rules. A `Rule` declares its states, its hyperparameters, and how it takes a step.

`rule_sets.py` says which rules each optimizer class has. `kernels.py` calls the ops for them.
"""
