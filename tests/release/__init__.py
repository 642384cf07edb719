"""Holds the package to the two promises of a release: its interface, and what users stored with it.

Each folder is what that commit wrote. See "What stays compatible" in docs/architecture.md.
"""

from pathlib import Path

RELEASES = [Path(__file__).parent / commit for commit in ("a694c39", "1d700e1", "deaafca")]
