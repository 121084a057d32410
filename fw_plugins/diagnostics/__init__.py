"""The training paper's checks for gradient masking."""
