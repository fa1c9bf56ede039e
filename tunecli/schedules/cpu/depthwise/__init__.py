"""Depthwise convolution, alone or fused with its neighbours."""
