"""The built-in discovery algorithms, one method or family to a file."""
