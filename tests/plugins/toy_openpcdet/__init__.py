"""Plain reference modules with OpenPCDet's interfaces, which the tests install under its names."""
