"""Readers that give a task file its rows. Every cell is text, exactly as it was saved."""
