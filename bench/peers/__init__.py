"""What users would run in place of gpu-prep, each written to be as fast as its tools allow."""
