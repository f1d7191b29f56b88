"""Ray starts the workers, in processes that this one does not start itself."""

import ray
import torch.distributed as dist

from tests.launchers.train import train


@ray.remote(num_cpus=1)
def work(rank):
    dist.init_process_group("gloo", "tcp://127.0.0.1:29411", rank=rank, world_size=2)
    return train(rank, 2)


if __name__ == "__main__":
    ray.init(num_cpus=2, include_dashboard=False, object_store_memory=80 << 20, _node_ip_address="127.0.0.1")
    print("norms", *ray.get([work.remote(rank) for rank in range(2)])[0])
