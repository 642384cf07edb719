"""Writes a `state_dict` (save.py) and reads one (load.py). docs/reference/formats.md has the format."""
