"""Lines in, lines out: the reader, the ordered substitutions and the writer."""
