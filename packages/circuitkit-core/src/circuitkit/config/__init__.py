"""The YAML files, read and checked in full before any model loads. Nothing here imports torch."""
