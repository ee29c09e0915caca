"""What the scripts share. TPKIT_BIN names the programs' folder, TPKIT_MPIRUN the launcher."""

import array
import json
import os
import shutil
import struct
import subprocess
import tempfile
import unittest
from pathlib import Path

BIN = Path(os.environ["TPKIT_BIN"])
MPIRUN = os.environ.get("TPKIT_MPIRUN")
ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests/fixtures"
needs_mpi = unittest.skipUnless(MPIRUN, "built without MPI")


def start(*arguments, processes=None, program="tpkit", **options):
    launcher = [MPIRUN, "-n", str(processes)] if processes else []
    command = [*launcher, BIN / program, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=100, check=False, **options
    )


def measure(*arguments):
    """The standard error, processor seconds and peak megabytes of one run of the command."""
    with subprocess.Popen([BIN / "tpkit", *arguments], stderr=subprocess.PIPE, text=True) as job:
        errors = job.stderr.read()
        usage = os.wait4(job.pid, 0)[2]
    return errors, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000


def split_file(path):
    data = Path(path).read_bytes()
    (length,) = struct.unpack("<Q", data[:8])
    return json.loads(data[8 : 8 + length]), data[8 + length :]


def read_tensors(path):
    header, data = split_file(path)
    header.pop("__metadata__", None)
    kinds = {"F32": "f", "I64": "q"}
    return {
        name: (
            entry["shape"],
            array.array(kinds[entry["dtype"]], data[slice(*entry["data_offsets"])]),
        )
        for name, entry in header.items()
    }


def write_ids(path, **rows):
    header, data = {}, b""
    for name, values in rows.items():
        offsets = [len(data), len(data) + 4 * len(values)]
        header[name] = {"dtype": "I32", "shape": [1, len(values)], "data_offsets": offsets}
        data += array.array("i", values).tobytes()
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
    return path


class ProgramTest(unittest.TestCase):
    def setUp(self):
        self.folder = Path(tempfile.mkdtemp(prefix="tpkit tést "))
        self.addCleanup(shutil.rmtree, self.folder)
        self.output = self.folder / "out.safetensors"

    def succeeds(self, *arguments, **options):
        result = start(*arguments, **options)
        self.assertEqual(result.returncode, 0, result.stdout + result.stderr)
        return result

    def fails(self, message, *arguments, **options):
        result = start(*arguments, **options)
        self.assertEqual(result.returncode, 1, result.stdout + result.stderr)
        errors = [line for line in result.stderr.splitlines() if line.startswith("error: ")]
        self.assertEqual(len(errors), 1, result.stderr)
        self.assertIn(message, errors[0])

    def assert_close(self, got, expected):
        self.assertTrue(any(want for _, want in expected.values()), "nothing is expected")
        for key, (shape, want) in expected.items():
            self.assertEqual((got[key][0], got[key][1].typecode), (shape, want.typecode))
            allowed = 1e-4 * max(map(abs, want), default=0)
            self.assertTrue(all(abs(a - b) <= allowed for a, b in zip(got[key][1], want)), key)
