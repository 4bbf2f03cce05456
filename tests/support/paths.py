"""The location of the repository, for tests that read its documentation, scripts or deployment files."""

from pathlib import Path

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]
