"""Networks, losses and targets."""
