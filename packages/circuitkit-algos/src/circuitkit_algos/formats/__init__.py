"""Other tools' circuit files."""
