"""Checks that includes respect the floors, all.hpp has all, and each header compiles alone.

Usage: check_headers.py COMPILER [FLAG...]
"""

import os
import re
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

INCLUDE = Path(__file__).resolve().parent.parent / "include"
ROOT = INCLUDE / "tpkit"

FLOORS = {
    "core": 1,
    "partition": 2,
    "comm": 3,
    "quant": 3,
    "ops": 4,
    "io": 4,
    "layers": 5,
    "pipeline": 5,
    "model": 6,
    "train": 6,
    "testing": 6,
    "models": 7,
    "planning": 7,
}
# What a plug-in may include besides floors 1 to 3. cuda/ launches the kernels of ops/, and
# compares a library's results with its own by testing/.
PLUG_INS: dict[str, set[str]] = {
    "cpu": set(),
    "cuda": {"ops", "testing"},
    "dlpack": set(),
    "mpi": {"cpu"},
    "nccl": {"cuda"},
}
UMBRELLAS = ("tpkit.hpp", "all.hpp")
# Each other library, by how its headers start, and the one folder that may include it.
LIBRARIES = {
    "Eigen/": "cpu",
    "cblas.h": "cpu",
    "immintrin.h": "cpu",
    "dlpack/": "dlpack",
    "nlohmann/": "io",
    "mpi": "mpi",
    "cuda": "cuda",
    "cublas": "cuda",
    "cudnn": "cuda",
    "nccl.h": "nccl",
}


def may_include(folder: str, other: str) -> bool:
    if folder in UMBRELLAS:
        return other in FLOORS or other in ("cpu", "compiled", "tpkit.hpp")
    if folder == "compiled":
        return other not in ("cuda", "nccl")
    if folder in PLUG_INS:
        return other == folder or other in PLUG_INS[folder] or FLOORS.get(other, 9) <= 3
    return other == folder or FLOORS.get(other, 9) < FLOORS[folder]


def includes_of(header: Path) -> list[str]:
    return re.findall(r'^\s*#\s*include\s*[<"]([^>"]+)', header.read_text(), re.MULTILINE)


def left_out_of_all(files: list[Path]) -> Iterator[str]:
    reached = [ROOT / "all.hpp"]
    for header in reached:
        named = (INCLUDE / name for name in includes_of(header) if name.startswith("tpkit/"))
        reached += [path for path in named if path not in reached]
    for path in files:
        if path.relative_to(ROOT).parts[0] in FLOORS and path not in reached:
            yield f"{path}: all.hpp does not include it"


def misplaced_includes(header: Path) -> Iterator[str]:
    folder = header.relative_to(ROOT).parts[0]
    for name in includes_of(header):
        if name.startswith("tpkit/"):
            allowed = may_include(folder, name.split("/")[1])
        elif homes := [home for start, home in LIBRARIES.items() if name.startswith(start)]:
            allowed = folder in homes
        else:  # Floors 1 to 3 need only the standard library, whose headers have no ending.
            allowed = FLOORS.get(folder, 9) > 3 or "." not in name
        if not allowed:
            yield f"{header}: may not include {name}"


def compile_errors(command: list[str], header: Path) -> str:
    result = subprocess.run(
        [*command, f"-I{INCLUDE}", "-fsyntax-only", "-xc++", "-"],
        input=f'#include "{header}"\n',
        capture_output=True,
        text=True,
        check=False,
    )
    return f"{header} does not compile alone:\n{result.stderr}" if result.returncode else ""


def main() -> int:
    files = sorted(path for path in ROOT.rglob("*") if path.is_file())
    faults = [fault for path in files for fault in misplaced_includes(path)]
    faults += left_out_of_all(files)
    # The GPU folders need CUDA's compiler, and their own build checks them.
    headers = [
        p
        for p in files
        if p.suffix == ".hpp" and not {"cuda", "nccl"} & set(p.relative_to(ROOT).parts)
    ]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        faults += filter(None, pool.map(lambda path: compile_errors(sys.argv[1:], path), headers))
    print(*faults, f"{len(headers)} headers checked, {len(faults)} faults", sep="\n")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
