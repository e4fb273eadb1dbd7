"""The fast forms of a block's operations, and all that differs from one device to another."""
