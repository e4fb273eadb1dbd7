"""What a plugin can offer, and how offers are found by name. Nothing here imports torch."""
