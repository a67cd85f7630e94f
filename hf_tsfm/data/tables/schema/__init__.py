"""Stage 2 of the reader: infer a table's `TableSchema`, and parse its columns by it."""
