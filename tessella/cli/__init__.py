"""The `tessella` command."""

from tessella.cli._main import main

__all__ = ["main"]
