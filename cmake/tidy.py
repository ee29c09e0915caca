"""Runs clang-tidy on every C++ source of a build.

Usage: tidy.py CLANG_TIDY BUILD_FOLDER

Nearly all of clang-tidy's time goes on the headers, and is the same for each source. So the sources
are read in a few bundles: with OpenBLAS, without it, and in the GPU simulator.
tidy_scope.cpp keeps the checks out of the system's headers.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

Flags = list[str]


def header_flags(command: str) -> Flags:
    words = shlex.split(command.replace("-isystem ", "-isystem"))
    # Read header-only, so that the definitions which tpkit::compiled holds are linted too.
    words = [word for word in words if not word.startswith("-DTPKIT_COMPIL")]
    return [word for word in words if word.startswith(("-D", "-I", "-isystem", "-fopenmp", "-std"))]


def bundle_of(source: Path, flags: Flags) -> str:
    if source.name in ("simt.cpp", "doctest.cpp"):
        return source.stem  # It defines what another library's header declares.
    if "tpkit_simulator_asan.dir" in source.parts:
        return "simulator"  # So do these.
    if any("shadow" in flag for flag in flags):
        return "simulated"
    return "cpu" if "-DTPKIT_HAS_OPENBLAS" in flags else "plain"


def included(source: Path, number: int) -> str:
    """Lines that include `source`, without its global names meeting those of another."""
    text = source.read_text()
    body = f'#define main main_{number}\n#include "{source}"\n#undef main\n'
    must_stay_global = re.search(r"^namespace \w", text, re.MULTILINE)
    if "\nint main(" not in text or must_stay_global:
        return body
    directives = "".join(re.findall(r"^#(?:include|if|el|endif).*\n", text, re.MULTILINE))
    return f"{directives}namespace program_{number} {{\n{body}}}\n"


def compile_scope(program: str, build: Path) -> Path:
    """Compiles the plug-in with the clang that `program` belongs to."""
    llvm = Path(shutil.which(program) or program).resolve().parents[1]
    source, plug_in = Path(__file__).with_name("tidy_scope.cpp"), build / "tidy_scope.so"
    flags = ["-std=c++17", "-shared", "-fPIC", f"-isystem{llvm}/include"]
    subprocess.run([str(llvm / "bin/clang++"), *flags, str(source), "-o", str(plug_in)], check=True)
    return plug_in


def main() -> int:
    program, build = sys.argv[1], Path(sys.argv[2]).resolve()
    tidy = [program, "--quiet", f"--load={compile_scope(program, build)}"]
    bundles: dict[str, dict[Path, Flags]] = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        source, flags = Path(entry["file"]), header_flags(entry["command"])
        if source.suffix != ".cu":
            bundles.setdefault(bundle_of(source, flags), {})[source] = flags

    def passes(name: str) -> bool:
        sources = bundles[name]
        path = build / f"tidy_{name}.cpp"
        path.write_text("".join(map(included, sources, range(len(sources)))))
        flags = [flag for source, own in sources.items() for flag in (*own, f"-I{source.parent}")]
        mains = ",".join(f"main_{number}" for number in range(len(sources)))
        options = {"bugprone-exception-escape.FunctionsThatShouldNotThrow": mains}
        config = json.dumps({"InheritParentConfig": True, "CheckOptions": options})
        command = [*tidy, f"--config={config}", str(path), "--", *dict.fromkeys(flags)]
        return subprocess.run(command, check=False).returncode == 0

    largest_first = sorted(bundles, key=lambda name: -len(bundles[name]))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return 0 if all(list(pool.map(passes, largest_first))) else 1


if __name__ == "__main__":
    sys.exit(main())
