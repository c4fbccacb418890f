"""Every transformer of diffusers, made tiny, with LoRA, checkpointing and a flow-matching loss."""
