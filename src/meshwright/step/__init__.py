"""One step on one rank: the passes over a batch, the totals, the update, and the state that it leaves."""
