import zlib


def coin(response, problem):
    """A third of all responses succeed, so that a random model's groups are of every kind."""
    return float(zlib.crc32(response.encode()) % 3 == 0)
