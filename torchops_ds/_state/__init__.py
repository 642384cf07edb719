"""What `optimizer.state` holds.

A rule declares a `Buffer` for each thing that it remembers, such as a momentum. The group's
precision options choose a `Codec` for it, which names the arrays that hold it. `entries` makes
those arrays in a store, and converts them when the options change.
"""
