"""Task files: their keys, and how a source's records become rows by their schema and templates."""
