"""Compiled bytes on disk: the container format, the keys, and the cache folder."""
