"""The `quantize` application."""
