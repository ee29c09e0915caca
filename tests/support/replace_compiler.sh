#!/usr/bin/env bash
# Usage: replace_compiler.sh COMMAND... -- COMPILER ARGUMENT...
# Runs COMMAND with the arguments, in place of COMPILER. CMake has one compiler for all targets.
command=()
while [[ $1 != -- ]]; do
  command+=("$1")
  shift
done
exec "${command[@]}" "${@:3}"
