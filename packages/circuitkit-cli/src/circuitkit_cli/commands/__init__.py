"""The built-in commands. Each reads its flags, calls the workflow, and prints the result."""
