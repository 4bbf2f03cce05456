"""Extracts the source of release 0.2.0 from the Git history, so that tests can run it beside the current version."""

import io
import os
import subprocess
import sys
import tarfile
from pathlib import Path

from tests.support.paths import REPOSITORY_ROOT

RELEASE_COMMIT = "20f8472"


def is_release_available():
    """Return False in a shallow clone, in a source archive, and without Git."""
    command = ["git", "-C", REPOSITORY_ROOT, "cat-file", "-e", f"{RELEASE_COMMIT}^{{commit}}"]
    try:
        return subprocess.run(command, capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


def extract_release(output_directory):
    """Extract the `zbroker` package, and return the environment variables that make Python import it."""
    archive = subprocess.check_output(["git", "-C", REPOSITORY_ROOT, "archive", RELEASE_COMMIT, "zbroker"])
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar_file:
        tar_file.extractall(output_directory, filter="data")
    environment = {"PYTHONPATH": str(output_directory)}
    # If the installed package took precedence, every test would pass without testing compatibility.
    command = [sys.executable, "-P", "-c", "import zbroker; print(zbroker.__file__)"]
    imported_path = subprocess.check_output(command, env=os.environ | environment, text=True).strip()
    assert Path(imported_path).is_relative_to(output_directory), imported_path
    return environment
