"""Two CPU processes under torchrun, on loopback."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from circuitkit import discover_circuit, load_circuit

from helpers import MANY_ROWS, assert_close, cli, write_task

SCRIPT = """
import json, os, sys
from pathlib import Path
from circuitkit import InputError, discover_circuit, sharded
from circuitkit.engine.batch import Batch

rank, configs, seen = os.environ["RANK"], json.loads(Path("configs.json").read_text()), set()
attribution = Batch.attribution
def watched(self, *args):
    if len(self.experiment.examples) > 1:  # not the engine's check of itself
        seen.update(self.indices)
    return attribution(self, *args)
Batch.attribution = watched
with sharded():
    discover_circuit(configs[0])
    Path(f"rows{rank}.json").write_text(json.dumps(list(seen)))
    for config in configs[1:]:
        discover_circuit(config)
    try:
        discover_circuit(configs[0], {"discovery.seed": rank})
    except InputError as error:
        Path(f"error{rank}.txt").write_text(str(error))
if rank == "1":  # outside `sharded`, a process is on its own
    discover_circuit(configs[0], {"output_path": "own.pt"})
"""


def torchrun(*arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = (
        f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    )
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    result = subprocess.run(
        [sys.executable, *launch.split(), *arguments],
        env=os.environ | {"GLOO_SOCKET_IFNAME": loopback},
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert result.returncode == 0, result.stderr
    return result


def test_each_process_runs_half_the_rows_and_the_scores_are_the_same(able_folder, tmp_path):
    cases = [
        {"algorithm": "eap-ig", "level": "edge"},
        {"algorithm": "eap-ig", "data_params": {"num_examples": 1}},
        {"algorithm": "eap", "level": "neuron", "intervention": "mean"},
        {"algorithm": "mask-search", "steps": 3, "swap_rounds": 1},
        {"algorithm": "mattr", "steps": 3},
        {"algorithm": "ibcircuit", "num_epochs": 3},
        *({"algorithm": name} for name in ("eap-exact", "acdc", "peap", "cdt")),
    ]
    shared = {"task": str(write_task(tmp_path, MANY_ROWS)), "data_params": {"num_examples": 9}}
    model = {"name": str(able_folder), "precision": "float32"}
    configs = [
        {"model": model, "discovery": shared | case, "output_path": f"{number}.pt"}
        for number, case in enumerate(cases)
    ]
    Path("configs.json").write_text(json.dumps(configs))
    Path("script.py").write_text(SCRIPT)
    torchrun("script.py")
    first, second = (set(json.loads(Path(f"rows{rank}.json").read_text())) for rank in (0, 1))
    assert (len(first), len(second), first | second) == (5, 4, set(range(9)))
    for config in configs:
        found, expected = load_circuit(config["output_path"]), discover_circuit(config)
        assert_close(found.values, expected.values, 1e-5)
    assert_close(load_circuit("own.pt").values, load_circuit("0.pt").values, 1e-6)
    assert all("processes differ" in Path(f"error{rank}.txt").read_text() for rank in (0, 1))


def test_a_pipeline_gives_the_same_report_and_speaks_once(able_folder, tmp_path):
    pipeline = {
        "model": str(able_folder),
        "task": str(write_task(tmp_path, MANY_ROWS)),
        "precision": "float32",
        "discovery": {"n_examples": 12},
        "evaluate": {"pillars": "patching,ablation,baselines,curve,stability", "n_examples": 11},
        "applications": [{"type": "prune", "repair": "none"}],
        "export": {"path": "pruned"},
    }
    Path("p.yaml").write_text(yaml.safe_dump(pipeline))
    result = torchrun("-m", "circuitkit_cli", "run", "p.yaml", "--set", "output_dir=two")
    assert result.stdout.count("Evaluated on") == result.stderr.count("one BOS") == 1
    assert Path("pruned/model.safetensors").exists()
    cli("run", "p.yaml", "--set", "output_dir=one")
    one, two = (json.loads(Path(f, "faithfulness_report.json").read_text()) for f in ("one", "two"))
    for key in ("patching_score", "ablation_score", "cpr", "cmd"):
        assert two[key] == pytest.approx(one[key], abs=1e-4)
        assert two["intervals"][key] == pytest.approx(one["intervals"][key], abs=1e-4)


def test_one_launch_runs_several_commands(able_folder, tmp_path):
    command = f"{sys.executable} -m circuitkit_cli"
    task = write_task(tmp_path, MANY_ROWS)
    script = (
        f"{command} discover -m {able_folder} -t {task} -n 8 -o c.pt && "
        f"{command} evaluate -a c.pt --pillars patching"
    )
    assert torchrun("--no-python", "sh", "-c", script).stdout.count("Evaluated on") == 1
