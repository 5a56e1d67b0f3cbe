"""The two ways in which an implementation turns a call down."""


class Unsupported(ValueError):
    """The implementation does not cover these shapes, dtypes or options, or this platform."""


class Unavailable(RuntimeError):
    """Something that the implementation needs is not installed. The message names the cure."""
