"""`Pipeline` and pipeline files: discovery, evaluation, applications and export in one go."""
