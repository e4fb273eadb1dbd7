"""Sparse dictionaries: autoencoders and transcoders, and their files."""
