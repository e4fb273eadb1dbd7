"""Configs, checked against the installed plugins, the task and the disk before a model loads.

Nothing here imports torch, so a fault in a file is reported at once.
"""
