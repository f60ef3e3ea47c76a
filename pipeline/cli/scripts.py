"""`tiger scripts`: the launch scripts, for someone who has the package and no checkout."""

from pathlib import Path

from ..errors import TigerError

SCRIPTS = Path(__file__).parents[2] / "launch"


def write_scripts(out: Path) -> None:
    scripts = {out / path.name: path.read_bytes() for path in sorted(SCRIPTS.iterdir()) if path.is_file()}
    if changed := [path for path, data in scripts.items() if path.exists() and path.read_bytes() != data]:
        raise TigerError(f"{changed[0]} is there already, and differs. Remove it, or name another folder.")
    out.mkdir(parents=True, exist_ok=True)
    for path, data in scripts.items():
        path.write_bytes(data)
        path.chmod((mode := path.stat().st_mode) | (mode & 0o444) >> 2)  # whoever may read it may run it
        print(path)
