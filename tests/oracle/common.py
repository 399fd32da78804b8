"""What the oracle scripts share."""

import json
import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FIXTURES = ROOT / "tests" / "fixtures"
FIRN = os.environ.get("FIRN", str(ROOT / "build" / "firn"))


def run_firn(command, **settings):
    flags = [f"--{key}={value}" for key, value in settings.items()]
    return subprocess.run([FIRN, command, *flags], capture_output=True, text=True, check=False)


def firn(command, **settings):
    """Runs a command, and returns the JSON lines that it prints."""
    result = run_firn(command, json=True, **settings)
    if result.returncode != 0:
        raise RuntimeError(result.stderr)
    return [json.loads(line) for line in result.stdout.split("\n") if line]


def write_lines(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().split("\n") if line]
