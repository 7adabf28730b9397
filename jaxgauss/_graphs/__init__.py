"""Factor graphs: structure on the host, sparse elimination, and belief propagation."""
