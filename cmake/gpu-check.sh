#!/bin/bash
# Tries tpkit on a real GPU.
#   gpu-check.sh build           makes build-gpu-check/kit/, which can be copied to another machine
#   gpu-check.sh run             runs the kit, and writes gpu-check-report.txt in the current folder
#   gpu-check.sh                 does both
#   gpu-check.sh rehearse [BIN]  runs a kit of the simulator's programs, by default from build/bin
# The kit holds a copy of this script. PYTHON names an interpreter that has PyTorch. For the build,
# ARCHITECTURES lists the GPUs, as CMake names them. For the run, MODEL may name the folder of a real
# Llama, such as SmolLM2-360M-Instruct; without it the jobs use random weights of that shape.
set -uo pipefail

here=$(cd "$(dirname "$0")" && pwd)
kit=$here
[[ -x $here/tpkit_gpu_checks ]] || kit=$here/../build-gpu-check/kit

# pack KIT COMMAND CHECKS COMPARE
pack() (
  set -e
  rm -rf "$1"
  mkdir -p "$1/lib"
  cp "$2" "$1/tpkit"
  cp "$3" "$1/tpkit_gpu_checks"
  cp "$4" "$here/gpu-check.sh" "$here"/../tests/cuda/kit/*.py "$1"
  cp -r "$here"/../tests/fixtures/{h3_diffusers,h3_clips,llama_tied,llama_biased,families,experts,hybrids,gguf} "$1"
  cp -r "$here/../tests/fixtures/adapters/llama/peft" "$1/adapter"
)

# From an empty folder and with a clean environment, as on a machine that has only the kit.
rehearse() {
  local bin=${1:-$here/../build/bin}
  work=$(mktemp -d)
  trap 'rm -rf "$work"' EXIT
  pack "$work/kit" "$bin"/{tpkit_simulated,tpkit_simulated_checks_asan,tpkit_compare_outputs}
  mkdir "$work/empty"
  env -i -C "$work/empty" PATH=/usr/bin:/bin PYTHON="${PYTHON:-python3}" \
    "$work/kit/gpu-check.sh" run && [[ -s $work/empty/gpu-check-report.txt ]]
}

build() (
  set -e
  cd "$here/.."
  cmake -S . -B build-gpu-check -DCMAKE_BUILD_TYPE=Release -DTPKIT_BUILD_BENCHMARKS=OFF \
    -DTPKIT_WITH_MPI=OFF -DTPKIT_WITH_OPENBLAS=OFF -DTPKIT_WITH_OPENMP=OFF \
    -DTPKIT_FETCH_CUDNN_FRONTEND=ON \
    -DCMAKE_CUDA_ARCHITECTURES="${ARCHITECTURES:-80-virtual;90a-real}" \
    -DTPKIT_CUDA_ARCHITECTURES="${ARCHITECTURES:-80-virtual;90a-real}" \
    -DCMAKE_CUDA_FLAGS="-Xfatbin=-compress-all --compress-mode=size" \
    -DCMAKE_EXE_LINKER_FLAGS="-s -static-libstdc++ -static-libgcc"
  cmake --build build-gpu-check -j "${JOBS:-$(nproc)}" --target tpkit tpkit_gpu_checks tpkit_compare_outputs
  pack "$kit" build-gpu-check/bin/{tpkit,tpkit_gpu_checks,tpkit_compare_outputs}
  "${PYTHON:-python3}" -m pip install -q --no-deps --no-compile -C build-dir=build/wheel --target "$kit/python" .
  size=$(du -s --apparent-size --block-size=1M "$kit" | cut -f1)
  echo "The kit is in $(cd "$kit" && pwd) ($size MiB)."
  ((size < 45)) || { echo "That is too much to carry: it must be under 45 MiB. List fewer ARCHITECTURES." >&2 && exit 1; }
)

summary=()
failures=0
# Every step shares one budget, so that a run ends in time whatever hangs.
budget=530

# step NAME SECONDS COMMAND...: runs it, notes how it went, and carries on.
step() {
  local name=$1 limit=$2 start=$SECONDS verdict=passed
  shift 2
  ((limit < budget - SECONDS)) || limit=$((budget - SECONDS))
  echo "== $name"
  if ((limit <= 0)); then
    verdict="FAILED (no time left)"
  else
    timeout --kill-after=5 "$limit" bash -o pipefail -c '"$@"' step "$@" </dev/null ||
      verdict="FAILED (status $?)"
  fi
  [[ $verdict == passed ]] || ((++failures))
  summary+=("$verdict: $name, $((SECONDS - start)) s")
}

# A library that the loader lacks is looked for in the kit's lib/, in Python's wheels, in conda and
# in the toolkits.
find_libraries() {
  local name folder folders=("$kit/lib")
  mapfile -t -O 1 folders < <(timeout 20 "$python" -c 'import glob, sys
for path in sys.path: print(*glob.glob(path + "/nvidia/*/lib"), sep="\n")' 2>/dev/null)
  folders+=("${CONDA_PREFIX-}/lib" "${CUDA_HOME-}"/lib{64,} /usr/local/cuda*/lib{64,})
  for name in $(lacking); do
    for folder in "${folders[@]}"; do
      [[ -n $folder && -e $folder/$name ]] || continue
      export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$folder
      break
    done
  done
  ldd "$kit/tpkit" | awk '/libcu|libnccl|libnv/ { print $1, $2, $3 }'
  [[ -z $(lacking) ]] && return
  echo "Not found: $(lacking | xargs). Copy them into $kit/lib, or set LD_LIBRARY_PATH."
  return 1
}

lacking() { ldd "$kit/tpkit" "$kit/tpkit_gpu_checks" | awk '/=> not found/ { print $1 }' | sort -u; }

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
# with --steps, it trains, and with --width it samples a clip.
model() {
  local folder=$1 dtype=$2 count=$3 tolerance=5e-2 out
  shift 3
  [[ $dtype != f32 ]] || tolerance=1e-4
  out=$(mktemp -d -p "$work")
  local run=("$kit/tpkit" run "$folder" --input "$folder/case.safetensors" "$@") type=--dtype
  case ${1-} in
    --steps) run[1]=train type=--precision run+=(--lr 1e-3) ;;
    --width) run[1]=sample run[4]=$kit/h3_clips/both.safetensors ;;
  esac
  "${run[@]}" --output "$out/cpu.safetensors" >/dev/null || return
  run+=("$type" "$dtype" --output "$out/gpu.safetensors")
  if ((count > 1)); then
    on_gpu "${run[1]}" "$count" "${run[@]:2}" || return
  else
    ${wrapper-} "${run[@]}" --device cuda >"$out/log" || { cat "$out/log" && return 1; }
  fi
  "$kit/tpkit_compare_outputs" "$out/gpu.safetensors" "$out/cpu.safetensors" "$tolerance"
}

# quantised_model FORMAT ACTIVATIONS
quantised_model() {
  local folder=$work/$1-$2
  mkdir "$folder" && cp "$kit"/h3_diffusers/{case.safetensors,config.json} "$folder" &&
    "$kit/tpkit" convert "$kit/h3_diffusers" "$folder/model.safetensors" --to "$1" >/dev/null &&
    model "$folder" f32 1 --activations "$2"
}

# on_gpu COMMAND RANKS OPTION...: the command on so many ranks, which may share a GPU.
on_gpu() {
  local run=("$kit/tpkit" "$1" "${@:3}" --device cuda)
  if (($2 == 1 || simulated)); then
    "${run[@]}" --ranks "$2" >/dev/null
  else
    ranks "$2" "${run[@]}" --rendezvous "$(mktemp -u -p "$work")" >/dev/null
  fi
}

# resumes FOLDER: a run that is stopped and resumed must end as one that is not.
resumes() {
  local flags=("$1" --input "$1/case.safetensors" --precision bf16 --lora-rank 8)
  on_gpu train 1 "${flags[@]}" --steps 2 --save "$work/straight" &&
    on_gpu train 1 "${flags[@]}" --steps 1 --save "$work/resumed" &&
    on_gpu train 1 "${flags[@]}" --steps 1 --save "$work/resumed" --resume "$work/resumed" &&
    cmp "$work"/{straight,resumed}/snapshot.safetensors
}

# is_exact FOLDER: the same bytes on 1, 2 and 3 ranks.
is_exact() {
  local count
  for count in 1 2 3; do
    on_gpu run $count "$1" --input "$1/case.safetensors" --exact --generate 8 --output "$work/exact$count" &&
      cmp "$work"/exact{1,$count} || return
  done
}

# packed FILE: a GGUF file's greedy ids and logits, against the CPU's.
packed() {
  local flags=("$1" --tokens 9 --generate 6 --dtype f32 --activations full)
  "$kit/tpkit" run "${flags[@]}" --output "$work/want" >/dev/null &&
    on_gpu run 1 "${flags[@]}" --output "$work/got" &&
    "$kit/tpkit_compare_outputs" "$work/got" "$work/want" 1e-4
}

# has_python CODE: whether the interpreter runs it, with the kit's package at hand.
has_python() { PYTHONPATH=$kit/python timeout 60 "$python" -c "$1" 2>/dev/null; }

timings() {
  "$kit/tpkit_gpu_checks" --time | tee "$work/timings"
}

run() {
  local checks=$kit/tpkit_gpu_checks python=${PYTHON:-python3} group name count tool sanitizer
  local rehearsal=() shape=360M
  local doctor=("$kit/tpkit" doctor --device cuda) clip=(--width 96 --height 64 --frames 22 --steps 2)
  date -u
  nvidia-smi --query-gpu=name,compute_cap,driver_version --format=csv,noheader 2>/dev/null
  nvidia-smi topo -m 2>/dev/null
  find_libraries || return
  gpus=$(timeout 60 "$checks" --gpus) || return
  simulated=$("$checks" --list | grep -c -m1 ^simulator/)
  SECONDS=0
  work=$(mktemp -d)
  trap 'rm -rf "$work"' EXIT
  export kit work gpus simulated TPKIT_TIMEOUT=30 NCCL_DEBUG=${NCCL_DEBUG:-WARN}
  export NCCL_DEBUG_FILE=/dev/stderr PYTHONDONTWRITEBYTECODE=1 # Standard output is parsed, or dropped.
  export -f ranks on_gpu model quantised_model resumes is_exact packed timings
  ((!simulated)) || rehearsal=(--simulated) shape=tiny

  # The most telling first, and a process each, since a fault in a kernel spoils all after it.
  step instructions 40 "$checks" instructions/
  step "doctor on one GPU" 90 "${doctor[@]}" --ranks 1
  step "heads of 128 in bf16" 30 model "$kit/families/wide_heads" bf16 1
  step "H3 in bf16" 20 model "$kit/h3_diffusers" bf16 1
  step "overlap on 2 ranks" 45 model "$kit/families/wide_heads" bf16 2 --mesh tp=2
  step "Llama, replaying graphs" 20 model "$kit/llama_tied" f32 1 --generate 12
  step timings 100 timings
  if has_python "import torch; assert $simulated or torch.cuda.is_available()"; then
    step "timings beside PyTorch" 45 "$python" "$kit/torch_timings.py" "$work/timings"
    step "timings of decoding" 150 "$python" "$kit/decoding_timings.py" "$kit/tpkit" "$work" "${rehearsal[@]}"
    step "making a model" 20 "$python" "$kit/made_up_llama.py" "$work/job" $shape ${MODEL:+--instead "$MODEL"}
    step "it answers" 40 model "$work/job" f32 1 --generate 12
    step "it trains and resumes" 40 resumes "$work/job"
    step "it is exact on 1, 2 and 3 ranks" 60 is_exact "$work/job"
    [[ -n ${MODEL-} ]] || skip "those jobs on real weights (MODEL is not set)"
  else
    skip "timings beside PyTorch and of decoding, and whole jobs ($python has no PyTorch with CUDA)"
  fi
  if has_python "import tpkit, torch; assert $simulated or torch.cuda.is_available()"; then
    PYTHONPATH=$kit/python step "the Python package on 2 ranks" 45 \
      ranks 2 "$python" "$kit/package_on_gpu.py" "$work/store" "${rehearsal[@]}"
  else
    skip "the Python package ($python cannot import it, or has no CUDA)"
  fi
  for group in $("$checks" --list | cut -d/ -f1 | uniq | grep -vx instructions); do
    # cuDNN takes up to half a second to plan each of some 60 shapes.
    [[ $group == cudnn ]] && count=100 || count=$((simulated ? 120 : 40))
    step "$group" $count "$checks" "$group/"
  done
  "$checks" --list | grep ^cudnn/ >/dev/null || skip "cuDNN's attention (not built in)"

  step "H3 in f32" 20 model "$kit/h3_diffusers" f32 1
  step "an H3 clip" 20 model "$kit/h3_diffusers" f32 1 "${clip[@]}"
  step "an H3 clip, offloaded" 20 model "$kit/h3_diffusers" bf16 1 "${clip[@]}" --offload
  step "FP8 weights" 20 quantised_model fp8 full
  step "NVFP4 weights" 20 quantised_model nvfp4 full
  step "Llama, drawing" 20 model "$kit/llama_tied" f32 1 --generate 6 --top-k 15 --top-p 0.8
  step "Llama in bf16, exact" 45 model "$kit/llama_tied" bf16 2 --exact --check
  step "Llama in bf16, offloaded" 20 model "$kit/llama_tied" bf16 1 --offload
  step "an adapter" 20 model "$kit/llama_biased" f32 1 --lora "$kit/adapter"
  for name in families/{mistral,qwen2,qwen3,gemma3} experts/qwen3_moe hybrids/{qwen3_5,gemma4,gpt_oss,deepseek_v3}; do
    step "${name#*/}, generating" 20 model "$kit/$name" f32 1 --generate 8
  done
  step "a GGUF file" 20 packed "$kit/gguf/qwen3_5_moe.gguf"
  step "MXFP4 experts" 20 packed "$kit/gguf/gpt_oss_mxfp4"
  step Wan 20 model "$kit/families/wan" bf16 1
  step "training in f32" 20 model "$kit/llama_tied" f32 1 --steps 3
  step "training in bf16" 20 model "$kit/llama_tied" bf16 1 --steps 3
  step "training an adapter" 20 model "$kit/llama_biased" f32 1 --steps 3 --lora "$kit/adapter"
  step "training in FP8" 20 "$kit/tpkit" train "$kit/llama_tied" --device cuda --precision fp8 \
    --input "$kit/llama_tied/case.safetensors" --steps 5

  if ((gpus > 1)); then
    step "doctor with a thread for each GPU" 90 "${doctor[@]}"
  else
    skip "a thread for each GPU (there is one GPU)"
  fi
  step "Ulysses in pieces" 45 model "$kit/families/wide_heads" bf16 2 --mesh sp=2
  for count in 2 3; do
    if ((simulated)); then
      skip "NCCL on $count processes (the simulator's does not span them)"
    else
      step "NCCL on $count processes" 60 ranks $count "$checks" --nccl "$work/id$count"
    fi
    step "H3 on $count ranks" 45 model "$kit/h3_diffusers" f32 $count
    step "Llama on $count ranks" 45 model "$kit/llama_tied" f32 $count --generate 12
    step "a pipeline on $count ranks" 45 model "$kit/llama_tied" f32 $count --steps 3 --mesh pp=$count
  done

  if ((!simulated)) && sanitizer=$(PATH=$PATH:/usr/local/cuda/bin command -v compute-sanitizer); then
    for tool in memcheck racecheck synccheck; do
      step "kernels under $tool" 60 "$sanitizer" --tool $tool --error-exitcode 1 \
        "$checks" instructions/ attention/ gradient/ pointwise/ transfer/random \
        matmul/dequantize matmul/transposed_fp8 matmul/few_rows matmul/groups
    done
    wrapper="$sanitizer --error-exitcode 1" step "H3 under memcheck" 60 model "$kit/h3_diffusers" bf16 1
  else
    skip "compute-sanitizer (not installed, or simulated)"
  fi

  printf '%s\n' "== summary after $SECONDS s" "${summary[@]}"
  ((failures == 0))
}

run_and_report() {
  if [[ ! -x $kit/tpkit_gpu_checks ]]; then
    echo "There is no kit yet: run the build step first." >&2
    return 1
  fi
  run 2>&1 | tee gpu-check-report.txt
  local status=${PIPESTATUS[0]}
  echo "The report is in $PWD/gpu-check-report.txt."
  return "$status"
}

case ${1-both} in
  build) build ;;
  run) run_and_report ;;
  rehearse) rehearse "${@:2}" ;;
  both)
    build
    status=$?
    ((status == 0)) || exit $status
    run_and_report
    ;;
  *)
    echo "usage: gpu-check [build|run|rehearse]" >&2
    exit 2
    ;;
esac
