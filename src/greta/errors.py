"""Every error that greta raises. A message says what was asked, what was found and what to do."""


class Error(Exception):
    """The base of all of greta's errors."""


class InvalidArgument(Error, ValueError):
    """A shape, type, device or value does not suit the call."""


class Unsupported(Error):
    """The request makes sense, but greta or this device cannot serve it."""


class DeviceUnavailable(Error):
    """The named device is absent or cannot be opened."""


class DeviceLost(Error):
    """The device stopped working. It stays unusable; `greta.device()` opens it afresh."""


class OutOfMemory(Error, MemoryError):
    """An allocation failed even after the pool gave back its cache."""


class Closed(Error):
    """An object was used after `close()`."""


class CaptureError(Error):
    """A call is not allowed while a graph is being captured, or the capture is malformed."""


class CompileError(Error):
    """A kernel could not be compiled."""


class ModelError(Error):
    """A checkpoint cannot be found, read or run."""
