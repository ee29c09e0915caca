#!/bin/bash
# Tries tpkit on a real GPU.
#   gpu-check.sh build   makes build-gpu-check/kit/, which can be copied to another machine
#   gpu-check.sh run     runs the kit; it needs only NVIDIA's driver and libraries
#   gpu-check.sh         does both
# The kit holds a copy of this script. PYTHON names an interpreter that has PyTorch.
set -uo pipefail

here=$(cd "$(dirname "$0")" && pwd)
kit=$here
[[ -x $here/tpkit_gpu_checks ]] || kit=$here/../build-gpu-check/kit

build() (
  set -e
  cd "$here/.."
  cmake -S . -B build-gpu-check -DCMAKE_BUILD_TYPE=Release -DTPKIT_BUILD_BENCHMARKS=OFF \
    -DTPKIT_WITH_MPI=OFF -DTPKIT_WITH_OPENBLAS=OFF -DTPKIT_WITH_OPENMP=OFF \
    -DTPKIT_FETCH_CUDNN_FRONTEND=ON \
    -DCMAKE_CUDA_ARCHITECTURES="80;90a-real;100a-real;120a-real" \
    -DCMAKE_EXE_LINKER_FLAGS="-s -static-libstdc++ -static-libgcc"
  cmake --build build-gpu-check -j "${JOBS:-$(nproc)}" --target tpkit tpkit_gpu_checks tpkit_compare_outputs
  rm -rf "$kit"
  mkdir "$kit"
  cp build-gpu-check/bin/{tpkit,tpkit_gpu_checks,tpkit_compare_outputs} cmake/gpu-check.sh \
    tests/cuda/torch_timings.py "$kit"
  cp -r tests/fixtures/{h3_diffusers,llama_tied} "$kit"
  echo "The kit is in $(cd "$kit" && pwd) ($(du -sm "$kit" | cut -f1) MB)."
)

summary=()
failures=0
# Every step shares one budget, so that a run ends in time whatever hangs.
budget=460

# step NAME SECONDS COMMAND...: runs it, notes how it went, and carries on.
step() {
  local name=$1 limit=$2 start=$SECONDS verdict=passed
  shift 2
  ((limit < budget - SECONDS)) || limit=$((budget - SECONDS))
  echo "== $name"
  if ((limit <= 0)); then
    verdict="FAILED (no time left)"
  else
    timeout --kill-after=5 "$limit" bash -c '"$@"' step "$@" || verdict="FAILED (status $?)"
  fi
  [[ $verdict == passed ]] || ((++failures))
  summary+=("$verdict: $name, $((SECONDS - start)) s")
}

skip() { summary+=("skipped: $*"); }

# ranks N COMMAND...: one process per rank. If they must share GPUs, each poses as a host of its own,
# since NCCL refuses two ranks of one host on one GPU; they then talk over the loopback interface.
ranks() {
  local count=$1 rank pid pids=() status=0
  shift
  for ((rank = 0; rank < count; ++rank)); do
    (
      export RANK=$rank WORLD_SIZE=$count LOCAL_RANK=$((rank % gpus))
      if ((count > gpus)); then
        export NCCL_HOSTID=tpkit-$rank NCCL_NET=Socket NCCL_SOCKET_IFNAME=lo
      fi
      exec "$@"
    ) &
    pids+=($!)
  done
  for pid in "${pids[@]}"; do wait "$pid" || status=1; done
  return $status
}

# model FOLDER DTYPE RANKS [OPTION...]: on GPUs against the CPU in float32. If the options start
# with --steps, it trains.
model() {
  local folder=$1 dtype=$2 count=$3 tolerance=5e-2 out
  shift 3
  [[ $dtype != f32 ]] || tolerance=1e-4
  out=$(mktemp -d -p "$work")
  local run=("$kit/tpkit" run "$folder" --input "$folder/case.safetensors" "$@") type=--dtype
  if [[ ${1-} == --steps ]]; then
    run[1]=train type=--precision
  fi
  "${run[@]}" --output "$out/cpu.safetensors" >/dev/null || return
  run+=(--device cuda "$type" "$dtype" --output "$out/gpu.safetensors")
  if ((count > 1)); then
    ranks "$count" "${run[@]}" --rendezvous "$out/id" >/dev/null || return
  else
    ${wrapper-} "${run[@]}" || return
  fi
  "$kit/tpkit_compare_outputs" "$out/gpu.safetensors" "$out/cpu.safetensors" "$tolerance"
}

quantised_model() {
  local folder=$work/$1
  mkdir "$folder" && cp "$kit"/h3_diffusers/{case.safetensors,config.json} "$folder" &&
    "$kit/tpkit" convert "$kit/h3_diffusers" "$folder/model.safetensors" --to "$1" >/dev/null &&
    model "$folder" f32 1 --activations full
}

timings() {
  "$kit/tpkit_gpu_checks" --time | tee "$work/timings"
  return "${PIPESTATUS[0]}"
}

run() {
  local checks=$kit/tpkit_gpu_checks group count tool python=${PYTHON:-python3} sanitizer
  if [[ ! -x $checks ]]; then
    echo "There is no kit yet: run the build step first." >&2
    return 1
  fi
  gpus=$("$checks" --gpus) || return
  SECONDS=0
  work=$(mktemp -d)
  trap 'rm -rf "$work"' EXIT
  export kit work gpus TPKIT_TIMEOUT=40
  export -f ranks model quantised_model timings
  nvidia-smi --query-gpu=name,compute_cap,driver_version --format=csv,noheader 2>/dev/null

  # A process each, since a fault in a kernel spoils everything after it.
  for group in instructions attention gradient transfer pointwise matmul; do
    step "$group" 40 "$checks" "$group/"
  done
  if "$checks" --list | grep -q ^cudnn/; then
    step "cuDNN's attention" 60 "$checks" cudnn/
  else
    skip "cuDNN's attention (built without cudnn-frontend)"
  fi
  step "H3 in f32" 20 model "$kit/h3_diffusers" f32 1
  step "H3 in bf16" 20 model "$kit/h3_diffusers" bf16 1
  step "H3 with FP8 weights" 20 quantised_model fp8
  step "H3 with NVFP4 weights" 20 quantised_model nvfp4
  step "Llama in f32, generating" 20 model "$kit/llama_tied" f32 1 --generate 12
  step "Llama in bf16" 20 model "$kit/llama_tied" bf16 1
  step "training in f32" 20 model "$kit/llama_tied" f32 1 --steps 3
  step "training in bf16" 20 model "$kit/llama_tied" bf16 1 --steps 3
  step "training in FP8" 20 "$kit/tpkit" train "$kit/llama_tied" --device cuda --precision fp8 \
    --input "$kit/llama_tied/case.safetensors" --steps 5

  step timings 90 timings
  if "$python" -c 'import torch; assert torch.cuda.is_available()' 2>/dev/null; then
    step "timings beside PyTorch" 60 "$python" "$kit/torch_timings.py" "$work/timings"
  else
    skip "timings beside PyTorch ($python has none with CUDA)"
  fi

  for count in 2 3; do
    step "NCCL on $count ranks" 60 ranks $count "$checks" --nccl "$work/id$count"
    step "H3 on $count ranks" 45 model "$kit/h3_diffusers" f32 $count
    step "Llama on $count ranks" 45 model "$kit/llama_tied" bf16 $count
    step "a pipeline on $count ranks" 45 model "$kit/llama_tied" f32 $count --steps 3 --mesh pp=$count
  done

  if sanitizer=$(PATH=$PATH:/usr/local/cuda/bin command -v compute-sanitizer); then
    for tool in memcheck racecheck synccheck; do
      step "kernels under $tool" 60 "$sanitizer" --tool $tool --error-exitcode 1 \
        "$checks" instructions/ attention/ gradient/ pointwise/ transfer/random \
        matmul/dequantize matmul/transposed_fp8
    done
    wrapper="$sanitizer --error-exitcode 1" step "H3 under memcheck" 60 model "$kit/h3_diffusers" bf16 1
  else
    skip "compute-sanitizer (not installed)"
  fi

  printf '%s\n' "== summary after $SECONDS s" "${summary[@]}"
  ((failures == 0))
}

case ${1-both} in
  build) build ;;
  run) run ;;
  both)
    build
    status=$?
    ((status == 0)) || exit $status
    run
    ;;
  *)
    echo "usage: gpu-check [build|run]" >&2
    exit 2
    ;;
esac
