"""Holds the package to the two promises of a release: its interface, and what users stored with it.

`a694c39/` is what that commit wrote. See "What stays compatible" in docs/architecture.md.
"""
