"""Ranks, device, mesh, collectives, and the description of a parameter's share."""
