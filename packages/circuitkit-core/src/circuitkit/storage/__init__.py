"""Files: atomic writes, the native circuit format, default names, and the cache of earlier work."""
