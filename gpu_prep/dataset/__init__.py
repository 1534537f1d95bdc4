"""Preparing whole datasets offline, and reading them back."""

from gpu_prep.core import pickles
from gpu_prep.dataset.prepare import prepare
from gpu_prep.dataset.reader import PreparedDataset
from gpu_prep.dataset.summary import Summary

__all__ = ["PreparedDataset", "Summary", "prepare"]

pickles.publish(__name__)
