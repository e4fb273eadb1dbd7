"""From a task's rows of text to examples in tokens."""
