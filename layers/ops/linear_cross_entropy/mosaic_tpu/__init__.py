"""The loss for TPUs, in Pallas: the logits never leave VMEM."""
