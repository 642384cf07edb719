"""Every private name of torch that this package relies on.

A name is looked up when it is first needed, and never with a default. So if torch renames one,
the feature that needs it raises, and no result goes wrong in silence. tests/test_torch_names.py
pins what each must do.
"""
