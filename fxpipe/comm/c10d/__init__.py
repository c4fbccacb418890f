"""Messages and collectives over torch.distributed's process groups (c10d): gloo and NCCL."""
