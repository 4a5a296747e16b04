"""The Containerfile's own commands, run without a container."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.shared import ROOT

CONTAINERFILE = (ROOT / "deploy/Containerfile").read_text()
PREFIX = "/opt/payload-processor"


def instructions(name):
    return re.findall(rf"^{name} (.*)", CONTAINERFILE, re.MULTILINE)


def copied():
    return [source for line in instructions("COPY") if "--from" not in line for source in line.split()[:-1]]


def test_the_build_context_is_exactly_what_is_copied():
    kept = re.findall(r"^!(.*)", (ROOT / ".containerignore").read_text(), re.MULTILINE)
    assert sorted(kept) == sorted(copied())
    assert [name for name in kept if not (ROOT / name).exists()] == []


def test_the_image_runs_as_a_numbered_user_that_is_not_root():
    last_stage = CONTAINERFILE.rpartition("\nFROM ")[2]
    assert int(re.findall(r"^USER (.*)", last_stage, re.MULTILINE)[-1]) > 0


@pytest.mark.timeout(600)
@pytest.mark.skipif(
    "TEST_INSTALL" not in os.environ, reason="downloads packages: set TEST_INSTALL=1 to run it"
)
def test_the_install_steps_give_an_entrypoint_that_takes_the_flags(tmp_path):
    source, prefix = tmp_path / "source", str(tmp_path / "installed")
    source.mkdir()
    for name in copied():
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for command in instructions("RUN"):
        subprocess.run(command.replace(PREFIX, prefix), shell=True, cwd=source, env=env, check=True)
    shutil.rmtree(source)
    entrypoint = json.loads(instructions("ENTRYPOINT")[0].replace(PREFIX, prefix))

    def run(*arguments):
        return subprocess.run([*entrypoint, *arguments], cwd=tmp_path, env={}, capture_output=True, text=True)

    config = ROOT / "config/processor/single-stage.yaml"
    assert run("check", "--config-file", config, "--resources", ROOT / "config/resources").returncode == 0
    assert "`demo` extra" in run("demo", "--once").stderr
