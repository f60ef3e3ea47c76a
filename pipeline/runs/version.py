"""Which code is running."""

import hashlib
import shutil
import subprocess
from importlib.metadata import version
from pathlib import Path


def code_version() -> dict[str, str]:
    """The release, a digest of the source, and the commit where there is a checkout: Ray's upload has none."""
    root = Path(__file__).resolve().parents[2]
    files = sorted(file for folder in ("models", "pipeline") for file in (root / folder).rglob("*.py"))
    facts = {
        "version": version("tiger-gan"),
        "sha256": hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest(),
    }
    if (root / ".git").exists() and shutil.which("git"):
        described = subprocess.run(["git", "describe", "--always", "--dirty"], cwd=root, capture_output=True, text=True)
        facts["commit"] = described.stdout.strip()
    return facts
