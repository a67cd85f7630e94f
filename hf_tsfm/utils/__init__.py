"""Domain-independent utilities. They import nothing else from this package."""
