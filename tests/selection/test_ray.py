"""Training on a real Ray instance that is bound to loopback and contacts nothing else."""

import functools
import importlib.util
import json
import os
import socket
import subprocess
import sys
import time
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import fusedmlp
from fusedmlp import resources
from fusedmlp.errors import InputError
from fusedmlp.selection.deadline import Deadline
from fusedmlp.selection.trials import cluster
from fusedmlp.selection.trials.runners import open_runner
from fusedmlp.selection.trials.training import Trainer
from tests.support import ROOT

pytestmark = pytest.mark.usefixtures("ray_home")
needs_ray = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the ray extra")


def scores(report):
    return [(one["sizes"], one["learning_rate"], one["errors"]) for one in report["candidates"]]


def listening_addresses():
    """Of this process and all below it. Ray brings psutil."""
    import psutil

    found = set()
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        try:
            connections = process.net_connections()
        except psutil.NoSuchProcess:
            continue
        found |= {c.laddr.ip.removeprefix("::ffff:") for c in connections if c.status == "LISTEN"}
    return found


@needs_ray
@pytest.mark.exhaustive
def test_ray_gives_the_same_scores_locally_and_by_address(xy, quick, tmp_path, monkeypatch):
    import ray

    expected = scores(fusedmlp.select(xy, **quick).report)
    np.savez(tmp_path / "data.npz", x=xy[0], y=xy[1])
    options = ["--params=420", "--depths=2", "--steps=60", "--seeds=2", "--device=cpu", "--json"]
    program = [sys.executable, "-m", "tests.selection.brief_command"]
    command = [*program, "select", tmp_path / "data.npz", *options]
    monkeypatch.setattr(Trainer, "_fit", None)  # so no trial can run in this process
    monkeypatch.setattr(resources, "workers", lambda: 1)  # each loads torch again
    with cluster.connect("local"):
        assert ray.cluster_resources()["CPU"] == 1
        assert scores(fusedmlp.select(xy, **quick, ray="local").report) == expected
        listening, address = listening_addresses(), ray.get_runtime_context().gcs_address
        guest = subprocess.run(  # it gets the core only if the first run gave it back
            [*command, "--out", tmp_path / "out", "--ray", address],
            cwd=ROOT,
            capture_output=True,
            text=True,
            timeout=300,
        )
    assert guest.returncode == 0, guest.stderr
    assert scores(json.loads(guest.stdout)) == expected
    assert listening and listening <= {"127.0.0.1", "::1"}
    assert not ray.is_initialized() and os.environ["HOME"] == str(tmp_path)


@needs_ray
@pytest.mark.exhaustive
def test_each_gpu_has_one_process_for_the_whole_run(monkeypatch):
    """Ray hands out two GPUs that need not exist, and a trial says where it ran."""
    import ray

    @dataclass(frozen=True)
    class Locating:
        device: torch.device

        def train(self, trial, deadline):
            time.sleep(0.2)
            return os.getpid(), os.environ["CUDA_VISIBLE_DEVICES"]

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(ray, "init", functools.partial(ray.init, num_cpus=3, num_gpus=2))
    places = set()
    with open_runner(Locating(torch.device("cuda", 1)), "local") as runner:
        for _ in range(100):  # until the second worker has started, and once more
            both = len(places) > 1
            places |= {place for _, place in runner(range(6), Deadline(), Deadline())}
            if both:
                break
    assert sorted(gpu for _, gpu in places) == ["0", "1"] and len(dict(places)) == 2


@needs_ray
def test_a_local_instance_is_set_up_to_ask_nothing_of_the_network(monkeypatch):
    """Runs the installed Ray's own look-ups under the settings, with their network calls cut."""
    import ray
    from ray._common.usage import usage_lib
    from ray._private import services

    asked, seen = [], {}

    def init(address, **options):
        configuration = os.path.expanduser("~/ray_bootstrap_config.yaml")
        usage_lib.get_cluster_config_to_report(configuration)
        seen.update(
            options, address=services.get_node_ip_address(), usage=usage_lib.usage_stats_enabled()
        )

    monkeypatch.setattr(
        usage_lib, "get_cloud_from_metadata_requests", lambda: asked.append("cloud")
    )
    monkeypatch.setattr(services, "node_ip_address_from_perspective", asked.append)
    monkeypatch.setattr(ray, "init", init)
    with cluster.connect("local"):
        pass
    assert not asked and seen["address"] in ("127.0.0.1", "::1")
    assert not seen["usage"] and not seen["include_dashboard"] and seen["resources"] == {"TPU": 0}
    if sys.platform == "linux":
        init("local")  # without the settings it would have asked both
        assert len(asked) == 2


@needs_ray
def test_an_address_where_nothing_listens_fails_at_once(xy):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match="no Ray cluster answers"):
            fusedmlp.select(xy, ray=f"127.0.0.1:{reserved.getsockname()[1]}")


def test_without_ray_the_message_names_the_extra(xy, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(InputError, match=r"fusedmlp\[ray\]"):
        fusedmlp.select(xy, ray="local")
