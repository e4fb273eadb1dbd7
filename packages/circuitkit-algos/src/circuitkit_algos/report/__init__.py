"""The page: what is shown of a circuit, where it is drawn, and the file that holds it all."""
