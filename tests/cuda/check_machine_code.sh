#!/bin/bash
# In every architecture's machine code, each of COUNT kernels whose names match a PATTERN must use
# all the INSTRUCTIONS, and no local memory. An instruction is a pattern for the start of its name.
# Usage: check_machine_code.sh LISTING ARCHITECTURES PATTERN COUNT INSTRUCTION...
set -euo pipefail

awk -v pattern="$3" -v expected=$(($4 * $2)) -v list="${*:5}" '
  BEGIN { wanted = split(list, instructions, " ") }
  /^arch = / { arch = $3 }
  /Function : / { kernel = arch " " $3; chosen = $3 ~ pattern; if (chosen) kernels[kernel] }
  !chosen { next }
  / (LDL|STL)[. ]/ { spills[kernel] }
  { for (i = 1; i <= wanted; ++i) if ($0 ~ " " instructions[i]) uses[kernel, i] }
  END {
    for (kernel in kernels) {
      ++found
      right = !(kernel in spills)
      for (i = 1; i <= wanted; ++i) right = right && (kernel, i) in uses
      if (right) ++good
      else print "wrong instructions in " kernel
    }
    print good + 0 " of " found + 0 " kernels are as they should be; expected " expected
    exit good != expected || found != expected
  }' "$1"
