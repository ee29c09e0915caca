"""Passes PyTorch's tensors through tpkit in place. Not part of the tests: it needs PyTorch.

pip install torch
python tests/peers/check_dlpack.py
"""

import ctypes
import gc
import subprocess
import tempfile
from pathlib import Path

import torch

INCLUDE = Path(__file__).parents[2] / "include"
SOURCE = r"""
#include <tpkit/core/host.hpp>
#include <tpkit/dlpack/dlpack.hpp>
using namespace tpkit;

extern "C" DLManagedTensor* transposed(DLManagedTensor* x) {
  return dlpack::share(dlpack::adopt(x).transpose(0, 1));
}
extern "C" DLManagedTensor* widened(DLManagedTensor* x) {
  return dlpack::share(host_clone(dlpack::adopt(x), DType::f64));
}
extern "C" void assign(DLManagedTensor* to, DLManagedTensor* from) {
  host_copy(dlpack::adopt(to), dlpack::adopt(from));
}
"""
TYPES = """float32 bfloat16 float16 float64 float8_e4m3fn float8_e5m2 int8 int16 int32 int64
           uint8 uint16 uint32 uint64 bool""".split()  # noqa: SIM905
FRESH, USED = b"dltensor", b"used_dltensor"

python = ctypes.pythonapi
python.PyCapsule_GetPointer.restype = ctypes.c_void_p
python.PyCapsule_New.restype = ctypes.py_object


def give(tensor):
    """The DLManagedTensor of a tensor, which the callee must now delete."""
    capsule = ctypes.py_object(tensor.__dlpack__())
    pointer = python.PyCapsule_GetPointer(capsule, FRESH)
    python.PyCapsule_SetName(capsule, USED)
    return ctypes.c_void_p(pointer)


def take(pointer):
    return torch.from_dlpack(python.PyCapsule_New(ctypes.c_void_p(pointer), FRESH, None))


def main():
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "bridge.so")
        command = ["c++", "-std=c++20", f"-I{INCLUDE}", "-shared", "-fPIC", "-xc++", "-"]
        subprocess.run([*command, "-o", path], input=SOURCE, text=True, check=True)
        bridge = ctypes.PyDLL(path)
    bridge.transposed.restype = bridge.widened.restype = ctypes.c_void_p

    for name in TYPES:
        whole = (torch.arange(35).reshape(5, 7) % 9).to(getattr(torch, name))
        part = whole[1:, 1::2]
        want = part.double().clone()
        assert torch.equal(take(bridge.widened(give(part))), want)

        back = take(bridge.transposed(give(part)))
        assert (back.data_ptr(), back.dtype) == (part.data_ptr(), part.dtype)
        bridge.assign(give(part), give(want.flip(0)))
        assert torch.equal(whole.double()[1:, 1::2], want.flip(0))
        del whole, part
        gc.collect()
        assert torch.equal(back.double(), want.flip(0).T)
    print(f"PyTorch {torch.__version__}: {len(TYPES)} types read, written and returned in place")


if __name__ == "__main__":
    main()
