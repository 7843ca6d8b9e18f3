"""The services of docker-compose.yml as plain processes, so that their roles are tested without Docker."""

import json
import os
import re
import shutil
import subprocess
from contextlib import ExitStack

import yaml

from support import COMMAND, PATIENCE, ROOT, unused_address, write_config

COMPOSE_FILE = ROOT / "docker-compose.yml"


class Project:
    """Each service sees only the volumes that it mounts, as links in a folder that stands for its root."""

    def __init__(self, folder, **variables):
        text = re.sub(r"\$\{(\w+):-([^}]*)\}", lambda each: variables.get(each[1], each[2]), COMPOSE_FILE.read_text())
        self.services, self._folder, self._address = yaml.safe_load(text)["services"], folder, unused_address()
        self.host = folder / "host"

    def start(self, name, stack):
        service, root = self.services[name], self._folder / name
        if not root.exists():
            for volume in service["volumes"]:
                self._mount(root, volume)
        words = [
            f"{root}{word}" if word.startswith("/") else self._address if word.endswith(":50051") else word
            for word in service["command"]
        ]
        variables = {key: str(value or "") for key, value in service.get("environment", {}).items()}
        variables |= {"SPLITAUDIT_MOUNTS": str(root), "SPLITAUDIT_SERVER": self._address, "COLUMNS": "200"}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        process = stack.enter_context(
            subprocess.Popen([*COMMAND, *words], cwd=root, env=os.environ | variables, **pipes)
        )
        stack.callback(process.kill)
        return process

    def run(self, *names):
        """Run every replica of these services at once, and return what they print. Each must succeed."""
        with ExitStack() as stack:
            replicas = {name: self.services[name].get("deploy", {}).get("replicas", 1) for name in names}
            processes = [self.start(name, stack) for name, count in replicas.items() for _ in range(count)]
            outputs = []
            for process in processes:
                outputs.append(process.communicate(timeout=PATIENCE)[0])
                assert process.returncode == 0, outputs[-1]
        return "".join(outputs)

    def _mount(self, root, volume):
        source, target = volume.split(":")[:2] if isinstance(volume, str) else (volume["source"], volume["target"])
        (self.host / source).mkdir(parents=True, exist_ok=True)
        (link := root / target.lstrip("/")).parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(self.host / source)


def test_every_role_plays_its_part_up_to_the_table(config, inputs, tmp_path):
    project = Project(tmp_path, CONFIG="own.toml", CLIENTS="2", DATA="./inputs", RESULTS="./only-on-the-host")
    shutil.copytree(inputs, project.host / "inputs")
    attack = {"name": "gm", "id": "my-attack", "queries": 200, "fit": {"steps": 3}}
    settings = config(data={"source": "digits.npz"}, model={"name": "models.py:small"}, attack=[attack])
    write_config(project.host / "inputs" / "own.toml", settings)

    project.run("prepare")
    project.run("client", "attacker", "server")
    table = project.run("scorer")

    run = project.host / "only-on-the-host" / "run-1"
    (result,) = json.loads((run / "results.json").read_text())["attacks"]
    assert re.search(rf"my-attack.*{100 * result['fidelity']:.1f}", table), table
    assert "only-on-the-host/run-1" in table
    assert (run / "report.html").exists()
