import pytest

from tests.support.ranks import Ranks


@pytest.fixture(scope="package")
def ranks():
    """By their number."""
    started = {1: Ranks(1), 2: Ranks(2)}
    yield started
    for own in started.values():
        own.close()
