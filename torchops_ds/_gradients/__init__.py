"""Gradients that are not where `.grad` says.

`.grad` then holds a stand-in: a tensor subclass with the parameter's shape, dtype and device, and
no memory. `on_host.HostGradient` stands for a gradient that has been offloaded, and
`used.UsedGradient` for one that the step inside backward has used and freed.
"""
