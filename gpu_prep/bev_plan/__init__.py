"""The plan object and its two byte formats."""
