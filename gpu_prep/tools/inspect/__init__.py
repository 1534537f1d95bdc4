"""Statistics of a set of clouds under a config, and suggested settings."""
