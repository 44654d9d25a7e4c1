"""FlashAttention for Hopper in Mosaic GPU. backend.py is the way in."""
