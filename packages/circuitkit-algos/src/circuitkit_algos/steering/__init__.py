"""Steering vectors: building one at some heads, measuring it, and storing it."""
