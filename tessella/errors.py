"""The exceptions that Tessella raises."""


class TessellaError(Exception):
    """Base class of every error that Tessella raises on purpose."""


class PlacementError(TessellaError, ValueError):
    """An array is on tiles, or on a device, where it cannot be."""


class TileMemoryError(TessellaError):
    """A plan does not fit in the chip's memory, or a tile program misuses that memory."""


class DeadlockError(TessellaError):
    """Every unfinished thread of a tile program is waiting for another."""


class RaceError(TessellaError):
    """Two threads of a tile program use the same memory, and nothing says which goes first."""


class ClockError(TessellaError):
    """A cycle count cannot be established. Raised in place of a wrong number."""


class UnsupportedError(TessellaError, ValueError):
    """The chip, or Tessella, lacks what was asked for, such as a dtype."""


class _ArgumentError(TessellaError, ValueError):
    """A bad argument. Callers catch it as `ValueError` or `TessellaError`."""
