#!/bin/bash
# In every architecture's machine code, each of COUNT kernels whose names match a PATTERN must use
# all the INSTRUCTIONS, and no local memory. An instruction is a pattern for the start of its name.
# Usage: check_machine_code.sh CUOBJDUMP OBJECT ARCHITECTURES PATTERN COUNT INSTRUCTION...
set -euo pipefail

PATH=$(dirname "$1"):$PATH # For nvdisasm.
kernels=$("$1" --dump-resource-usage "$2" | grep -o '_ZN[^ :]*' | grep -E "$4" | sort -u | paste -sd,)
"$1" --dump-sass --function "$kernels" "$2" 2>/dev/null | awk -v expected=$(($5 * $3)) -v list="${*:6}" '
  BEGIN { wanted = split(list, instructions, " ") }
  /^arch = / { arch = $3 }
  /Function : / { kernel = arch " " $3; kernels[kernel] }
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
  }'
