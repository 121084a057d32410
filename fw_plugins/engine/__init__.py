"""Running many small searches in full batches."""
