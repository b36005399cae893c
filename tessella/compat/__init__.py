"""Runs programs that were written for other libraries. Importing this patches nothing."""

from tessella.compat._install import install, uninstall

__all__ = ["install", "uninstall"]
