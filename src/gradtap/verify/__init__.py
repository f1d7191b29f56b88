"""Whether an engine computes the right gradient: test jobs on real ranks, and the comparison of two gradients.

`audit` judges a user's own training as it goes, and `against` compares two recordings of it.

A test job is the short training run that `check` and `compare` share. In the command's own process, `config` reads
the user's file, `accelerate_config` and `fit` make a `Plan` of it, and `launch` starts the ranks and watches them. On
each rank, `worker` hands the `workload` to one of the `drivers`, which trains it as a user's loop would. `measure`
times that, and `verifier` compares it with the `reference`. `omissions` lists what the job did not cover.
"""
