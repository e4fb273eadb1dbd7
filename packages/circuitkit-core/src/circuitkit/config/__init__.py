"""The schemas of the YAML files, and how their values are read and checked.

Nothing here looks up a task, writes a file or loads a model.
"""
