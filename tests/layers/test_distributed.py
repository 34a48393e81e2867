"""`heedful.distributed` in real processes on loopback. The scenarios are in `distributed_worker.py`."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from heedful import distributed

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0", "TRITON_INTERPRET": "1"}
WORKER = Path(__file__).parents[1] / "helpers/distributed_worker.py"


def in_ranks(function, size, folder, *arguments):
    """Once a rank has failed, the others are stopped, for they may be waiting for it."""
    logs, ranks = [folder / f"{rank}.log" for rank in range(size)], []
    try:
        for rank, log in enumerate(logs):
            with log.open("w") as file:
                command = sys.executable, WORKER, function, folder, str(rank), *arguments
                ranks.append(subprocess.Popen(command, stdout=file, stderr=file, env=os.environ | LOOPBACK))
        while None in (codes := [rank.poll() for rank in ranks]) and not any(codes):
            time.sleep(0.05)
    finally:
        for rank in ranks:
            rank.kill()
    assert codes == [0] * size, "\n".join(log.read_text() for log in logs)
    return [log.read_text() for log in logs]


@pytest.mark.one_in(3)
@pytest.mark.parametrize("size", [2, 3, 4])
def test_every_scenario(size, tmp_path):
    assert "passed disagreements" in in_ranks("run_scenarios", min(size + 1, 4), tmp_path, str(size))[-1]


def test_when_a_rank_dies_the_others_fail(tmp_path):
    assert ["noticed" in log for log in in_ranks("die_midway", 3, tmp_path)] == [True, False, True]


def test_without_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        distributed.ring_attention(*torch.ones(3, 1, 2, 4))
