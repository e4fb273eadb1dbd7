"""The applications that train."""
