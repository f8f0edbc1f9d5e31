"""`meshwright plan`: whether a job fits, in which layout, and how long it takes.

`workload` describes the job, `memory` and `speed` estimate one way of running it, and `search` ranks the
ways. None of them imports torch. `trace` runs the real step on fake tensors instead.
"""
