"""Groups tensors into buckets of bounded size."""

MIN_BUCKETS = 8


def in_buckets(sizes: dict[str, int], limit: int) -> list[list[str]]:
    """In order. A tensor above the limit is a bucket by itself."""
    buckets: list[list[str]] = []
    room = -1
    for name, size in sizes.items():
        if size > room:
            buckets.append([])
            room = limit
        buckets[-1].append(name)
        room -= size
    return buckets
