"""What `gradtap check` must find in each script."""

from typing import NamedTuple


class Fault(NamedTuple):
    kind: str
    says: str
    """Some words of the finding."""
    against: bool = False
    """Whether it shows only against the same script on one process."""
    needs: str = ""
    """The library that it trains with, besides torch."""
    resumed: bool = False
    """Whether it shows only beside the same script with `--resume`."""


FAULTS = {
    "forward_on_module": Fault("replicas", "model.module(x)"),
    "no_sync_to_the_end": Fault("replicas", "no_sync()"),
    "norms_drift_apart": Fault("replicas", "in norm.weight, norm.bias."),
    "loss_scales_differ": Fault("replicas", "the loss scale is 512 on rank 1, 1024 on rank 0"),
    "checkpoint_on_one_rank": Fault("replicas", "the same weights"),
    "scheduler_on_one_rank": Fault("replicas", "the same weights"),
    "same_samples": Fault("duplicates", "ranks 0, 1"),
    "layer_left_out": Fault("zero", "no optimizer steps head.weight, head.bias:"),
    "optimizer_before_wrapping": Fault("zero", "holds none of the parameters"),
    "updates_lost_in_bf16": Fault("zero", "the rounding of 16-bit weights"),
    "no_zero_grad": Fault("leftover", "still holds that of the step before"),
    "zero_grad_in_the_loop": Fault("batches", "only the last 1 of 3 counts"),
    "zero_grad_before_the_step": Fault("batches", "cleared between backward and the step"),
    "clipping_in_the_loop": Fault("batches", "the micro-batches count 0."),
    "fsdp2_never_syncs": Fault("batches", "will miss some of the gradient"),
    "hook_that_sums": Fault("factor", "2 times the mean of what the ranks computed"),
    "clipping_before_unscaling": Fault("clipping", "clipped to 0.1 while it still held the loss scale"),
    "clipping_each_shard": Fault("clipping", "scaled its part by"),
    "clipping_each_stage": Fault("clipping", "scaled its part by"),
    "factor_hidden_by_clipping": Fault("factor", "3 times that of the other command", against=True),
    "mean_of_means": Fault("weighting", "with other weights", against=True),
    "contrastive_all_gather": Fault("differs", "all_gather", against=True),
    "checkpointing_cuts_the_graph": Fault("cut", "use_reentrant=False"),
    "wrong_backward": Fault("backward", "the backward of Silu at gallery/wrong_backward.py"),
    "autocast_around_the_loop": Fault("stale", "cache_enabled=False"),
    "tied_by_data": Fault("untied", "embed.weight, head.weight are separate parameters"),
    "clipping_nothing": Fault("clipping", "is given no parameters"),
    "no_causal_mask": Fault("leak", "depends on later tokens"),
    "labels_not_shifted": Fault("labels", "shifted not at all"),
    "root_of_zero": Fault("nonfinite", "the backward of sqrt (SqrtBackward0) at gallery/root_of_zero.py"),
    "schedule_steps_for_each_rank": Fault("update", "another learning rate: 0.00064 here, and 0.0008", against=True),
    "deepspeed_scale_grows": Fault("update", "The loss scale has grown", against=True, needs="deepspeed"),
    "resume_without_optimizer": Fault("resume", "the optimizer's exp_avg is missing", resumed=True),
    "deepspeed_zero0_fp16": Fault("factor", "1/128 of the mean", needs="deepspeed"),
    "deepspeed_autocast_clipping": Fault("clipping", "(the loss scale)", needs="deepspeed"),
    "deepspeed_accumulation": Fault("batches", "only micro-batch 3 of 3 counts", needs="deepspeed==0.17.6"),
    "mt5_under_trainer": Fault("factor", "6 times that of the other command", against=True, needs="transformers"),
}
