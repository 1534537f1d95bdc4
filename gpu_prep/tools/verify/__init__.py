"""Writing a frame's tensors, comparing a device's with them, and finding why they differ.

`report` runs a `Check` for each op whose output a dump holds. A check compares under a `Setup`, and
lists the hypotheses that might explain a difference; `diagnosis` searches among them.
"""
