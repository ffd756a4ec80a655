"""The README's first command. The demo checks each step of its story against Airflow and the tables."""

import os
import re
import subprocess
import sys

from airflow_refresh_provider.demo.local_airflow import free_port


def test_the_demo_tells_its_whole_story_and_leaves_nothing_behind(tmp_path):
    command = [sys.executable, "-m", "airflow", "refresh", "demo", "--exit", "--port", str(free_port())]
    demo = subprocess.run(command, env={**os.environ, "TMPDIR": str(tmp_path)}, capture_output=True, text=True)
    assert demo.returncode == 0, demo.stdout + demo.stderr
    assert re.findall(r"^(\d)\. ", demo.stdout, re.MULTILINE) == [*"123456"]
    assert not [*tmp_path.glob("airflow-refresh-demo-*")]
