"""MIL backbones, one file a paper."""
