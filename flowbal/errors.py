"""The ways in which flowbal fails on purpose."""


class InputError(ValueError):
    """A bad recipe, file or argument. The command line prints the message and exits with status 2."""


class RunError(RuntimeError):
    """A run cannot go on. The command line prints the message and exits with status 1."""


class Fault(Exception):
    """A worker died, failed or hung. The run replaces it, and gives up only if faults keep coming."""


class SamplerFault(Fault):
    """A fault that leaves the learners unharmed."""
