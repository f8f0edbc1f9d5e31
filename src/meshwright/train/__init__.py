"""Assembling a job, the loop, one step, tasks and evaluation."""
