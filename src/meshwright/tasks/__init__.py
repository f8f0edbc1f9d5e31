"""What is learned: how a batch becomes inputs, and outputs a loss."""
