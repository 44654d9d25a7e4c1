"""What the Mosaic TPU kernels share."""
