"""What a request is: a voxel config, a view, a quantization, and the presets."""
