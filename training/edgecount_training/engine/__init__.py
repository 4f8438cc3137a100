"""The training loop, optimizer, distributed training and distillation."""
