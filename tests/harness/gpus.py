"""Ranks on GPUs with NCCL, also where there are fewer GPUs than ranks."""

import os

import torch


def hide_from_this_process():
    """Engines start CUDA on import if they see a GPU, and a process that has done so cannot fork working ranks."""
    parent, is_available, start = os.getpid(), torch.cuda.is_available, torch.cuda._lazy_init

    def start_on_ranks_alone():
        if os.getpid() == parent:
            raise RuntimeError("CUDA may only be used on ranks")
        start()

    torch.cuda.is_available = lambda: os.getpid() != parent and is_available()
    torch.cuda._lazy_init = start_on_ranks_alone  # ColossalAI asks for the GPU's model regardless


def take_gpu(rank, ranks):
    """Call it before the process group is made. `rank` and `ranks` count on this machine."""
    count = torch.cuda.device_count()
    if not count:
        raise RuntimeError("--gpu needs a GPU, and a build of torch for CUDA")
    if count < ranks:
        # NCCL refuses two ranks of one host on one GPU. As hosts of their own they may share it, and talk by sockets.
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_NET="Socket", NCCL_SOCKET_IFNAME="lo")
    os.environ["LOCAL_RANK"] = str(rank % count)
    torch.cuda.set_device(rank % count)
