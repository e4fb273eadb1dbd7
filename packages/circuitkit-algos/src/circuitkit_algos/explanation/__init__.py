"""Say what a circuit's nodes do, from measurements alone."""
