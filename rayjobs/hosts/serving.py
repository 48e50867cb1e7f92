"""The training function that every `TorchTrainer` worker runs."""

import datetime
import ipaddress
import os
import pickle
import socket
import threading
import uuid
from typing import Any

import ray
import ray.train
import torch
import torch.distributed as dist
from ray.train.collective import broadcast_from_rank_zero

from rayjobs.engine.group import Group
from rayjobs.hosts.mailbox import BEAT_SECONDS
from rayjobs.hosts.remote_worker import RemoteWorker

COLLECTIVE_TIMEOUT = datetime.timedelta(hours=2)
"""A lost worker shows at once as a closed connection. This only has to outlast one worker's share of an evaluation."""


def _rendezvous(rank: int, size: int) -> dist.Store:
    host = ray.util.get_node_ip_address()
    if ipaddress.ip_address(host).is_loopback and broadcast_from_rank_zero(len(ray.nodes()) == 1):
        # All on one machine, so a file will do. A TCP store would ask the DNS server for its peers' names.
        file = os.path.join(ray.get_runtime_context().get_temp_dir(), f"rayjobs-{uuid.uuid4().hex}")
        return dist.FileStore(broadcast_from_rank_zero(file), size)
    address = descriptor = None
    if rank == 0:  # left to itself, the store would listen on every interface
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        address, descriptor = listener.getsockname()[:2], listener.detach()
    host, port = broadcast_from_rank_zero(address)
    return dist.TCPStore(host, port, size, is_master=rank == 0, master_listen_fd=descriptor)


def _join(use_gpu: bool) -> Group:
    device = torch.device("cpu")
    if use_gpu and torch.cuda.is_available():
        from ray.train.torch import get_device

        torch.cuda.set_device(device := get_device())
    context = ray.train.get_context()
    rank, size = context.get_world_rank(), context.get_world_size()
    if size == 1:
        return Group(device)
    store = _rendezvous(rank, size)
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo", store=store, rank=rank, world_size=size, timeout=COLLECTIVE_TIMEOUT
    )
    return Group(device, distributed=True)


def _beat(mailbox: Any, ended: threading.Event) -> None:
    while not ended.is_set():
        mailbox.beat.remote()
        ended.wait(BEAT_SECONDS)


def serve(mailbox: Any, *, use_gpu: bool) -> None:
    """Rank 0 takes each request from the mailbox and passes it on, until the gang ends."""
    group = _join(use_gpu)
    worker = RemoteWorker(group)
    ended = threading.Event()
    if group.rank == 0:
        threading.Thread(target=_beat, args=(mailbox, ended), daemon=True).start()
        worker.restarted = ray.get(mailbox.start.remote()) > 0
    number, reply, job = 0, None, b""
    try:
        while True:
            request = None
            if group.rank == 0:
                request = ray.get(mailbox.exchange.remote(number, reply))
                if isinstance(request, tuple) and request[1] == job:
                    request = (request[0], None, request[2])
            request, reply = group.share(request)[0], None
            if request is False:
                return
            if request is not True:
                number, job = request[0], request[1] or job
                reply = pickle.dumps(worker.run(job, pickle.loads(request[2])))
    finally:
        ended.set()
        worker.close()
