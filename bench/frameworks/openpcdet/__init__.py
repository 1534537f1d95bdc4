"""The OpenPCDet plugin in the real framework: its proof and its benchmark."""
