"""Stage 3 of the reader: resample an indexed table's targets and covariates onto a regular grid."""
