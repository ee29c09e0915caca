"""Runs each fault in each place on one transport, and checks the message and the exit status.

Usage: matrix.py PROGRAM threads|nccl
       matrix.py PROGRAM mpi LAUNCHER...
TPKIT_CELLS, a regular expression, picks some of the cells by their names, "place/fault".

Rank 2 of 3 is the one that fails. cells.cpp holds the faults, and places.hpp the places.
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

SUPPRESSIONS = Path(__file__).with_name("asan.supp")
ALL = ("threads", "mpi", "nccl")
SOON = 15  # Seconds. Faults that need no deadline get one far beyond this.


@dataclass
class Fault:
    message: str | None  # A regular expression. None if only the launcher can speak.
    transports: tuple[str, ...] = ALL
    waits_for_the_deadline: bool = False


@dataclass
class Place:
    operation: str  # What a timeout there names; a regular expression.
    faults: dict[str, Fault]


CAUSE = r"the first \\x1b\[2Jcause"
RETURNED = r"rank 2 returned while rank [01] was still waiting for it"
TIMEOUT = r"rank [01] waited [\d.]+ s for rank 2 in {operation}"

# These can strike anywhere.
FAILURES = {
    "throw": Fault(f"rank 2: {CAUSE}"),
    "return": Fault(RETURNED),
    "allocation": Fault(r"rank 2: (cannot allocate \d+ bytes on GPU 2: )?out of memory"),
    "kill": Fault(None, ("mpi",)),
    "cut_network": Fault(r".*there was a network error.*", ("nccl",)),
    "stall": Fault(TIMEOUT, waits_for_the_deadline=True),
}

# These try how a job ends, wherever it was.
ENDINGS = {
    "all_throw": Fault(f"(rank \\d: )?{CAUSE}"),
    "throw_a_number": Fault(r"rank 2: an exception that is not a std::exception"),
    "throw_beside_a_busy_rank": Fault(f"rank 2: {CAUSE}"),
    "abort": Fault(r".*rank 2( failed)?: it gave up"),
    "exit": Fault(r"rank 2: it called exit in the middle of the job", ("mpi",)),
    "freeze": Fault(TIMEOUT, ("mpi",), waits_for_the_deadline=True),
    "unreceived": Fault(r"rank 0 returned while rank 2 was still waiting for it"),
}


def disagreement(first, other, transports=ALL):
    text = f"ranks disagree: rank 0 called {first} but rank 2 called {other}"
    return Fault(r"(rank 1: )?" + re.escape(text), transports)


SCATTER = "reduce_scatter along dimension 0 of f32 [4, 8]"
ADOPT = "adopt(check_agreement = 1, max_fragment_bytes = {})"

PLACES = {
    "start_up": Place(
        "require_same",
        {
            "return": FAILURES["return"],
            "return_before_set_up": Fault(RETURNED, ("threads", "nccl")),
            "stall_before_set_up": Fault(
                r"rank [01] waited [\d.]+ s for "
                r"(rank 2 in (require_same|split)|the other ranks in MPI's start-up)",
                waits_for_the_deadline=True,
            ),
            "exit_before_set_up": Fault(None, ("mpi",), waits_for_the_deadline=True),
            "other_facts": Fault(
                r"(rank 1: )?ranks disagree on the seed: rank 0 has 1 but rank 2 has 2"
            ),
            "other_mesh": disagreement("Mesh(tp=3)", "Mesh(sp=3)"),
            "other_options": disagreement(ADOPT.format(2**30), ADOPT.format(64), ("mpi",)),
        },
    ),
    "collective": Place(
        re.escape(SCATTER),
        {
            **FAILURES,
            **ENDINGS,
            "other_shape": disagreement("all_reduce of f32 [4, 8]", "all_reduce of f32 [4, 9]"),
            "other_dtype": disagreement("all_reduce of f32 [4, 8]", "all_reduce of i32 [4, 8]"),
            "other_dimension": disagreement(SCATTER, SCATTER.replace("0", "1")),
            "other_operation": disagreement(SCATTER, "all_gather along dimension 0 of f32 [-1, 8]"),
            "other_order": disagreement(SCATTER, "barrier"),
            "other_message": disagreement(SCATTER, "send of f32 [4, 8]", ("mpi",)),
            "other_shape_unchecked": Fault(
                r"(rank \d: )?rank (2 sent (144|more than 128) bytes but rank [01] expected 128"
                r"|[01] sent 128 bytes but rank 2 expected 144)",
                ("threads", "mpi"),
            ),
        },
    ),
    "window": Place(
        r"reduce_scatter along dimension 0 of f32 \[3, \d+\]",
        {
            name: replace((FAILURES | ENDINGS)[name], transports=("mpi",))
            for name in ("throw", "kill", "freeze", "exit")
        },
    ),
    "message": Place("receive", {name: FAILURES[name] for name in ("return", "stall")}),
    "pipeline": Place(
        r"a pipeline's transfer for the \w+ of microbatch \d on stage \d",
        {
            **FAILURES,
            "none": Fault(""),
            "other_shape": Fault(
                r"(rank \d: )?ranks disagree: rank 0 called a pipeline step of 8 microbatches on 3 "
                r"stages but rank \d called a pipeline step of 9 microbatches on 3 stages"
            ),
        },
    ),
    "snapshot": Place(
        r"(all_gather along dimension 0 of u8 \[-1\]|the collection of w of f32 \[4, 8\]|barrier)",
        {**FAILURES, "none": Fault("")},
    ),
    "conformance": Place("", {"none": Fault("")}),
}


def run(command, deadline):
    """The exit status, or None after a hang, the standard error, and the files left."""
    settings = {
        "TPKIT_TIMEOUT": str(deadline),
        # A job that fails leaves memory behind on purpose, and so does any MPI.
        "ASAN_OPTIONS": f"allocator_may_return_null=1:detect_leaks=0:suppressions='{SUPPRESSIONS}'",
        "TSAN_OPTIONS": "allocator_may_return_null=1:atexit_sleep_ms=0",
    }
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as output:
        job = subprocess.Popen(
            [*command, folder], env=os.environ | settings, stdout=output, stderr=output
        )
        try:
            status = job.wait(60)
        except subprocess.TimeoutExpired:
            job.terminate()  # A launcher then ends its ranks.
            status = None
        output.seek(0)
        return status, output.read(), {p.name: p.read_bytes() for p in Path(folder).iterdir()}


def complaint(where, name, fault, status, output):
    errors = re.findall(r"^error: (.*)$", output, re.MULTILINE)
    if status is None:
        return "it hung"
    if re.search(r"(ERROR|FATAL|SUMMARY): \w+Sanitizer|runtime error: ", output):
        return "a sanitizer spoke"
    if name == "none":
        return f"status {status}" if status != 0 or errors else ""
    if fault.message is None:
        return "" if status != 0 and len(errors) <= 1 else f"status {status}, {len(errors)} errors"
    message = fault.message.replace("{operation}", PLACES[where].operation)
    if len(errors) != 1 or not re.fullmatch(message, errors[0]):
        return f"expected one error, {message}"
    # After a failure in its start-up, MPICH's launcher reports the ranks that it killed.
    in_start_up = name in ("stall_before_set_up", "other_options")
    return "" if status == 1 or (in_start_up and status == 9) else f"status {status}"


def main(program, transport, *launcher):
    def check(cell):
        where, name, fault = cell
        # MPI's start-up must fit into the deadline too.
        deadline = (3 if launcher else 2) if fault.waits_for_the_deadline else 100
        start = time.monotonic()
        status, output, files = run([*launcher, program, transport, where, name], deadline)
        seconds = time.monotonic() - start
        wrong = complaint(where, name, fault, status, output)
        if where == "snapshot" and not wrong:
            kept = b'"second"' if name == "none" else b'"first"'
            whole = (
                list(files) == ["snapshot.safetensors"] and kept in files["snapshot.safetensors"]
            )
            wrong = "" if whole else f"it left {list(files)}, not the {kept.decode()} snapshot"
        wrong = wrong or ("too slow" if seconds > SOON else "")
        verdict = f"FAILED: {wrong}\n{output}" if wrong else "ok"
        print(f"{where}/{name} ({seconds:.1f} s): {verdict}\n", end="", flush=True)
        return not wrong

    cells = [
        (where, name, fault)
        for where, place in PLACES.items()
        for name, fault in place.faults.items()
        if transport in fault.transports
        and re.search(os.environ.get("TPKIT_CELLS", ""), f"{where}/{name}")
    ]
    # Most of a cell's time is spent asleep.
    with ThreadPoolExecutor(2 if launcher else 4) as pool:
        passed = sum(pool.map(check, cells))
    print(f"{passed} of {len(cells)} cells passed on {transport}")
    return 0 if cells and passed == len(cells) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
