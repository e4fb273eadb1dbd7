"""Draw a task's rows, and fill in the spaces and foils that they lack."""
