"""Groups of real ranks, under torchrun."""
