"""A Hugging Face model made ready for the engine: its blocks, its twin, and one pass through it."""
