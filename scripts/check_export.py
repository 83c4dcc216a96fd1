"""Fail unless rag_circuits/ equals a fresh export of the notebooks. Changes nothing in the checkout."""

import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory


def modules(root: Path) -> dict[str, str]:
    files = root.glob("rag_circuits/**/*.py")
    return {file.relative_to(root).as_posix(): file.read_text(encoding="utf-8") for file in files}


def fresh_export(root: Path) -> dict[str, str]:
    # nbdev never deletes a module, so only an export into an empty folder shows the orphans.
    with TemporaryDirectory() as folder:
        shutil.copy(root / "pyproject.toml", folder)
        shutil.copytree(root / "nbs", Path(folder, "nbs"))
        subprocess.run([Path(sys.executable).with_name("nbdev-export")], cwd=folder, check=True)
        return modules(Path(folder))


def main() -> None:
    root = Path.cwd()
    have, want = modules(root), fresh_export(root)
    problems = [f"{name}: no notebook exports it; delete it" for name in have.keys() - want.keys()]
    problems += [
        f"{name}: differs from a fresh export; edit the notebook and run `make export`"
        for name in want
        if have.get(name) != want[name]
    ]
    if problems:
        sys.exit("\n".join(sorted(problems)))
    print(f"All {len(want)} modules equal a fresh export.")


if __name__ == "__main__":
    main()
