"""The two ways in which a route turns a call down."""


class Unsupported(ValueError):
    """The route does not cover these shapes, dtypes or options, or this target."""


class Unavailable(RuntimeError):
    """Something that the route needs is not installed. The message names the cure."""
