"""Writes a `state_dict` (save.py) and reads one (load.py). See docs/reference/formats.md."""
