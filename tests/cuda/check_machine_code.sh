#!/bin/bash
# In every architecture's machine code, each tensor-core attention kernel must use the instructions
# that it is built around, and no local memory.
# There are 18: the forward and the two of the backward, for two types and three head sizes.
# Usage: check_machine_code.sh CUOBJDUMP PROGRAM ARCHITECTURES
set -euo pipefail

PATH=$(dirname "$1"):$PATH # For nvdisasm.
kernels=$("$1" --dump-resource-usage "$2" | grep -o '_ZN[^ :]*TensorCoreAttention[^ :]*' | sort -u | paste -sd,)
"$1" --dump-sass --function "$kernels" "$2" 2>/dev/null | awk -v expected=$((18 * $3)) '
  /^arch = / { arch = $3 }
  /Function : / { kernel = arch " " $3; kernels[kernel] }
  match($0, / (HMMA|LDSM|LDGSTS|LDL|STL)[. ]/) { uses[kernel, substr($0, RSTART + 1, RLENGTH - 2)] }
  END {
    for (kernel in kernels) {
      ++found
      if ((kernel, "HMMA") in uses && (kernel, "LDSM") in uses && (kernel, "LDGSTS") in uses &&
          !((kernel, "LDL") in uses) && !((kernel, "STL") in uses)) ++good
      else print "wrong instructions in " kernel
    }
    print good + 0 " of " found + 0 " kernels are as they should be; expected " expected
    exit good != expected || found != expected
  }'
