"""Writes a `state_dict` (save.py) and reads one (load.py). docs/formats.md has the format."""
