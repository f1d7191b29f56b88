"""A short training run on real ranks, which `check` and `compare` share.

In the command's own process, `options` and `config` make a `Plan`, and `launch` starts the ranks and watches them. On
each rank, `worker` hands the `workload` to one of the `drivers`, which trains it as a user's loop would; `measure`
times that, and `verify` compares it with the `reference`.
"""
