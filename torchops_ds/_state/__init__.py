"""What `optimizer.state` holds.

A rule declares a `StateSpec` for each thing that it remembers, such as a momentum. The group's
precision options choose a codec for each, which names the arrays that hold it. `entries` makes
those arrays in a store, and converts them when the options change.
"""
