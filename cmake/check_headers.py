"""Checks that includes respect the floors, all.hpp has all, and each header compiles alone.

Usage: check_headers.py CLANG [FLAG...]
"""

import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import cache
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
    "runtime": 6,
    "train": 6,
    "testing": 6,
    "decoder": 7,
    "diffusion": 7,
    "models": 8,
    "planning": 8,
}
# What a plug-in may include besides floors 1 to 3. cuda/ launches the kernels of ops/, and
# compares a library's results with its own by testing/.
PLUG_INS: dict[str, set[str]] = {
    "cpu": set(),
    "cuda": {"ops", "testing"},
    "dlpack": set(),
    "mpi": {"cpu", "shm"},
    "nccl": {"cuda"},
    "shm": set(),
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


@cache
def includes_of(header: Path) -> list[str]:
    return re.findall(r'^\s*#\s*include\s*[<"]([^>"]+)', header.read_text(), re.MULTILINE)


def reached_from(start: Path) -> list[Path]:
    reached = [start]
    for header in reached:
        named = (INCLUDE / name for name in includes_of(header) if name.startswith("tpkit/"))
        reached += [path for path in named if path not in reached]
    return reached


def left_out_of_all(files: list[Path]) -> Iterator[str]:
    reached = reached_from(ROOT / "all.hpp")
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


def standard_headers(command: list[str], headers: list[Path]) -> list[Path]:
    """The files of the C++ library that `headers` include."""
    found = subprocess.check_output([*command, "-M", "-xc++", "-"], input=b"#include <vector>")
    (vector,) = (Path(word) for word in found.decode().split() if word.endswith("/vector"))
    names = {name for header in headers for name in includes_of(header) if name.isidentifier()}
    return [vector.with_name(name) for name in sorted(names)]


def compile_errors(command: list[str], headers: list[Path]) -> list[str]:
    """Compiles each header as a clang submodule, which sees only what it includes.

    That is as strict as compiling each alone, but parses every header once.
    """
    kinds = {"[system]": standard_headers(command, headers), "": headers}
    submodules = "".join(
        f'  module "{path}" {kind} {{ header "{path}" export * }}\n'
        for kind, paths in kinds.items()
        for path in paths
    )
    flags = ["-fmodules", "-fno-implicit-module-maps", "-fmodule-name=all", "-Xclang"]
    flags += ["-fmodules-local-submodule-visibility", "-Xclang", "-emit-module", f"-I{INCLUDE}"]
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "all.modulemap").write_text(f"module all {{\n{submodules}}}\n")
        compile_all = [*command, *flags, "-xc++", "-c", "all.modulemap"]
        result = subprocess.run(
            compile_all, cwd=scratch, capture_output=True, text=True, check=False
        )
    return [f"A header does not compile alone:\n{result.stderr}"] if result.returncode else []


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
    faults += compile_errors(sys.argv[1:], headers)
    print(*faults, f"{len(headers)} headers checked, {len(faults)} faults", sep="\n")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
