"""Gradients that are not where `.grad` says.

`.grad` then holds a stand-in: a tensor subclass with the parameter's shape, dtype and device, and
no memory. `on_host.HostGradient` stands for a gradient that has been offloaded, and
`used.UsedGradient` for one that the step inside backward has used and freed.

Note [One rule for gradients]
We take a gradient only when nobody else holds it, as they would go on to edit or reduce memory that
the step no longer reads. `holders.py` tells. And we keep no reference to a parameter: a strong one
would keep it alive after it has been sharded, and `swap_tensors` refuses one that has a weak one.
"""
