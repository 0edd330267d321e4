import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def start_python(*arguments, **environment):
    """Start Python in a new process that sees this checkout."""
    path = os.pathsep.join([str(ROOT), str(ROOT / "kernels"), *filter(None, [os.environ.get("PYTHONPATH")])])
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": path} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def run_python(*arguments, **environment):
    """And require success."""
    process = start_python(*arguments, **environment)
    stdout, stderr = process.communicate()
    assert process.returncode == 0, stdout + stderr
    return subprocess.CompletedProcess(process.args, 0, stdout, stderr)
