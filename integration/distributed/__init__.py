"""Draft on rank 0 of a `torch.distributed` group, and broadcast to the other ranks."""
