"""How long a user's source file takes to compile, header-only and with tpkit::compiled."""

import resource
import tempfile
from pathlib import Path

from programs import HERE, duration, output_of, print_heading, print_row

ROOT = HERE.parent
PROGRAM = ROOT / "tests/adoption/project/main.cpp"
MODEL = ROOT / "tests/fixtures/families/qwen3"
LIBRARY_SOURCES = sorted(ROOT.glob("cmake/compiled/*.cpp"))
COMPILER = ["g++", "-std=c++20", "-O2", "-DNDEBUG", "-fopenmp", "-DTPKIT_HAS_OPENBLAS"]


def seconds_to_compile(source: Path, target: Path, *flags: str) -> float:
    """Processor time, which other load moves less than it moves the clock."""

    def spent() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    before = spent()
    output_of(*COMPILER, f"-I{ROOT / 'include'}", *flags, "-c", source, "-o", target)
    return spent() - before


def compare() -> None:
    print_heading("Source file", "Time")
    with tempfile.TemporaryDirectory() as scratch:
        source, target, program, result = (
            Path(scratch, name) for name in ("only.cpp", "user.o", "user", "result")
        )
        for header in ("tpkit.hpp", "all.hpp"):
            source.write_text(f"#include <tpkit/{header}>\n")
            print_row(f"Only includes `{header}`", duration(seconds_to_compile(source, target)))

        library = {path: Path(scratch, f"{path.stem}.o") for path in LIBRARY_SOURCES}
        for path, compiled in library.items():
            defines = ["-DTPKIT_COMPILING_DEFINITIONS"] if path.stem == "models" else []
            seconds = seconds_to_compile(path, compiled, "-DTPKIT_COMPILED", *defines)
            print_row(f"`{path.name}` of `tpkit::compiled`", duration(seconds))

        results = set()
        for name, flags, libraries in (
            ("header-only", [], []),
            ("with `tpkit::compiled`", ["-DTPKIT_COMPILED"], list(library.values())),
        ):
            seconds = seconds_to_compile(PROGRAM, target, *flags)
            print_row(f"Loads a decoder and generates, {name}", duration(seconds))
            output_of(*COMPILER, target, *libraries, "-lopenblas", "-o", program)
            output_of(program, MODEL, result)
            results.add(result.read_bytes())
    print(f"\nThe two programs wrote {'the same' if len(results) == 1 else 'DIFFERENT'} bytes.")
