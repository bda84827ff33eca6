"""Runs a test file as two JAX processes on this machine, each with two CPU devices."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import jax


def run_two(script):
    """The JSON that each process printed last."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    options = {
        "stdout": subprocess.PIPE,
        "env": os.environ | {"PYTHONPATH": str(Path(__file__).parent)},
    }
    workers = [
        subprocess.Popen([sys.executable, script, address, rank], **options) for rank in "01"
    ]
    try:
        outputs = [worker.communicate(timeout=600)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    return [json.loads(output.splitlines()[-1]) for output in outputs]


def join():
    """Called first in each of those processes."""
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_disable_most_optimizations", True)
    address, rank = sys.argv[1:]
    jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
