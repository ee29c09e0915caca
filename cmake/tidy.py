"""Runs clang-tidy on every C++ source of a build.

Usage: tidy.py CLANG_TIDY BUILD_FOLDER

Nearly all of clang-tidy's time goes on the headers, and is the same for each source. So the sources
are read in a few bundles: with OpenBLAS, without it, and in the GPU simulator.
"""

import json
import os
import re
import shlex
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
    if source.parent.name == "simulator" or source.name == "doctest.cpp":
        return source.stem  # It defines what another library's header declares.
    if any("shadow" in flag for flag in flags):
        return "simulated"
    return "cpu" if "-DTPKIT_HAS_OPENBLAS" in flags else "plain"


def included(source: Path, number: int) -> str:
    """Lines that include `source`, without its global names meeting those of another."""
    text = source.read_text()
    body = f'#define main main_{number}\n#include "{source}"\n#undef main\n'
    if "\nint main(" not in text or re.search(r"^namespace \w", text, re.MULTILINE):
        return body
    directives = "".join(re.findall(r"^#(?:include|if|el|endif).*\n", text, re.MULTILINE))
    return f"{directives}namespace program_{number} {{\n{body}}}\n"


def main() -> int:
    program, build = sys.argv[1], Path(sys.argv[2]).resolve()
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
        command = [program, "--quiet", f"--config={config}", str(path), "--", *dict.fromkeys(flags)]
        return subprocess.run(command, check=False).returncode == 0

    largest_first = sorted(bundles, key=lambda name: (name != "simulated", -len(bundles[name])))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return 0 if all(list(pool.map(passes, largest_first))) else 1


if __name__ == "__main__":
    sys.exit(main())
