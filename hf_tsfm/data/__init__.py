"""Read tables as regular series, and draw training windows from them, from corpora and from generators."""
