"""Read files and frames into a `RawTable`."""
