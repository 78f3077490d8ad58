"""Drafts for a `torch.distributed` group, which rank 0 broadcasts to the other ranks."""
