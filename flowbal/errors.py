"""The ways in which flowbal fails on purpose."""

from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """A bad recipe, file or argument. The command line prints the message and exits with status 2."""


class RunError(RuntimeError):
    """A run cannot go on. The command line prints the message and exits with status 1."""


class Fault(Exception):
    """A worker died, failed or hung. The run replaces it, and gives up only if faults keep coming."""


class SamplerFault(Fault):
    """A fault that leaves the learners unharmed."""


@contextmanager
def blaming(what: str, *kinds: type[Exception]) -> Iterator[None]:
    """Puts `what` before the message of bad input. Errors of the other `kinds` count as bad input too."""
    caught: tuple[type[Exception], ...] = (InputError, *kinds)
    try:
        yield
    except caught as error:
        raise InputError(f"{what}: {getattr(error, 'strerror', None) or error}") from None
