"""Plugins that run unmodified detection frameworks without their compiled extensions.

Importing `gpu_prep.plugins.openpcdet` or `gpu_prep.plugins.mmdet3d` activates that plugin. The
other modules are the framework-neutral parts, and importing them has no side effects.
"""
