"""Prove and time the mmdetection3d plugin in a checkout of the framework."""
