"""gradtap's own training script, which `check CONFIG` and `compare` put through the checker of `--against`.

In the command's own process, `config` reads the user's file, `accelerate_config` and `fit` make a `Plan` of it, and
`launch` runs the ranks as a job, and waits for their `outcome`. On each rank, `worker` hands the `workload` to one of
the `drivers`, which trains it as a user's loop would. `measure` times that, and the `course` has each step compared
with the `reference`. `omissions` lists what the job did not cover.
"""
