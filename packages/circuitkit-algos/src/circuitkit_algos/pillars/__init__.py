"""The built-in ways to judge a circuit."""
