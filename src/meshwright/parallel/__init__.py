"""One file for each parallel dimension. `collectives` states the rule that they all follow."""
