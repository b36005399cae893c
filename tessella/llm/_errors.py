"""What the runtime raises. Each leaves the requests that are running as they were."""

from tessella.errors import TessellaError


class TraceCoverageError(TessellaError, RuntimeError):
    """A traced call needs a program that warm-up did not compile."""


class CacheFullError(TessellaError, RuntimeError):
    """A request needs blocks, or a slot, that are not free."""


class _OrderError(TessellaError, RuntimeError):
    """A call came too early or too late."""
