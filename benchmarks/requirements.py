"""Installs what another library's trials need, in a folder that only those trials put on their module path."""

import subprocess
import sys
from pathlib import Path


def installed(name: str) -> Path:
    folder = Path(sys.prefix) / name
    if not folder.exists():
        requirements = Path(__file__).with_name(f"{name}-requirements.txt")
        command = ["-m", "pip", "install", "--quiet", "--no-deps", "--target", str(folder), "-r", str(requirements)]
        subprocess.run([sys.executable, *command], check=True)
    return folder
