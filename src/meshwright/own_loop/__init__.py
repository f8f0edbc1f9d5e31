"""What a user's own training loop needs: FSDP, a sampler and checkpoints."""
