"""The host's memory of the pieces that were encoded."""

import collections
import threading
from collections.abc import Hashable

import numpy as np


class FeatureCache:
    """Pieces' features, up to `max_bytes` of them. The least recently used go first. It is thread-safe.

    Args:
        errors: The list to which callbacks append what they caught.
    """

    def __init__(self, max_bytes: int, errors: list[Exception]):
        self.max_bytes, self.errors = max_bytes, errors
        self.used_bytes = 0
        self._entries: collections.OrderedDict[Hashable, np.ndarray] = collections.OrderedDict()
        self._encoded = self._found = 0
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> np.ndarray | None:
        with self._lock:
            features = self._entries.get(key)
            if features is not None:
                self._entries.move_to_end(key)
                self._found += 1
            return features

    def put(self, key: Hashable, features: np.ndarray) -> None:
        """Counts a piece as encoded, and keeps its features if they can fit."""
        with self._lock:
            self._encoded += 1
            # Devices that miss a piece at the same time each encode it.
            if key in self._entries or features.nbytes > self.max_bytes:
                return
            self._entries[key] = features
            self.used_bytes += features.nbytes
            while self.used_bytes > self.max_bytes:
                self.used_bytes -= self._entries.popitem(last=False)[1].nbytes

    def take_counts(self) -> tuple[int, int]:
        """How many pieces were encoded, and how many were found, since the last call."""
        with self._lock:
            counts = self._encoded, self._found
            self._encoded = self._found = 0
            return counts

    def close(self) -> None:
        """Lets go of all features. JAX's own caches keep this object alive after a run has ended."""
        with self._lock:
            self._entries.clear()
            self.used_bytes = 0
