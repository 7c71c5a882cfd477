"""Tell samples apart by their content."""

import numpy as np
import xxhash

from calib.core.dataset import Feed


def digest(feed: Feed) -> int:
    """A hash of a sample's inputs."""
    hashed = xxhash.xxh3_64()
    for name in sorted(feed):
        for value in feed[name] if isinstance(feed[name], list) else [feed[name]]:
            if isinstance(value, np.ndarray) and value.dtype != object:
                hashed.update(repr(value.shape).encode())
                hashed.update(value.reshape(-1).view(np.uint8).data)
            else:
                hashed.update(repr(value.tolist() if isinstance(value, np.ndarray) else value).encode())
    return hashed.intdigest()
