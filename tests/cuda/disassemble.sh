#!/bin/bash
# Writes the machine code of an object's kernels, for each architecture, without its encoding.
# Usage: disassemble.sh CUOBJDUMP OBJECT LISTING
set -euo pipefail

PATH=$(dirname "$1"):$PATH # For nvdisasm.
"$1" --dump-sass "$2" | LC_ALL=C grep -E '^arch = |Function : |;' | tr -s ' ' >"$3"
