"""Optimizers, learning-rate schedules and the gradient norm."""
