"""Checks of the plugins and of the recipes in docs/migration.md, in each framework itself."""
