"""Tasks and their rows, and how a row's text becomes tokens. Nothing here runs a model."""
