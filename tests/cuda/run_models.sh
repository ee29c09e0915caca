#!/bin/bash
# Runs checkpoints on simulated GPUs and compares the outputs with their stored results.
# Usage: run_models.sh BIN GROUP [MPIEXEC...], where GROUP is one of the cases at the end.
set -euo pipefail

bin=$1
fixtures=$(dirname "$0")/../fixtures
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
launcher=()

# matches FOLDER TOLERANCE OPTION...
matches() {
  local folder=$1 tolerance=$2
  shift 2
  echo "$(basename "$folder") $*"
  # The expected losses are for this rate.
  [[ ${command-} != train || $* == *--lr* ]] || set -- "$@" --lr 1e-3
  rm -f "$work/out.safetensors"
  "${launcher[@]}" "$bin/tpkit_simulated" "${command-run}" "$folder" --device cuda \
    --input "$folder/${variant-}case.safetensors" --output "$work/out.safetensors" "$@" >/dev/null
  "$bin/tpkit_compare_outputs" "$work/out.safetensors" "$folder/${variant-}expected.safetensors" "$tolerance"
}

# samples MODEL FOLDER REQUEST CASE TOLERANCE OPTION...
samples() {
  local model=$1 folder=$2 request=$3 case=$4 tolerance=$5
  shift 5
  echo "$(basename "$folder") $case $*"
  "$bin/tpkit_simulated" sample "$model" --device cuda --input "$folder/$request.safetensors" \
    --output "$work/out.safetensors" "$@" >/dev/null
  "$bin/tpkit_compare_outputs" "$work/out.safetensors" "$folder/expected.safetensors" "$tolerance" "$case."
}

# refuses WORDS COMMAND...: it must fail with one line that holds the words.
refuses() {
  local words=$1
  shift
  if "$@" >/dev/null 2>"$work/error"; then
    echo "expected a failure from: $*"
    return 1
  fi
  cat "$work/error"
  [[ $(wc -l <"$work/error") == 1 ]] && grep -qF -- "$words" "$work/error"
}

needs_reference() {
  if [[ -z ${TPKIT_REFERENCE_DIR-} ]]; then
    echo "skipped: TPKIT_REFERENCE_DIR is not set"
    exit 77
  fi
}

# on_few_ranks FOLDER OPTION_FOR_F32...
on_few_ranks() {
  for ranks in 1 2 3; do
    matches "$1" 1e-4 --ranks $ranks --dtype f32 "${@:2}"
    matches "$1" 5e-2 --ranks $ranks --dtype bf16
  done
}

case $2 in
  reference)
    needs_reference
    on_few_ranks "$TPKIT_REFERENCE_DIR/h3_tiny"
    on_few_ranks "$TPKIT_REFERENCE_DIR/h3_nvfp4"
    on_few_ranks "$TPKIT_REFERENCE_DIR/llama_tiny" --generate 16
    cp -r --no-preserve=mode "$TPKIT_REFERENCE_DIR/field/llama_fp8_channel" "$work/w8a8"
    mv "$work"/w8a8/expected{_w8a8,}.safetensors
    matches "$work/w8a8" 1e-4 --dtype f32 --ranks 2
    for name in gemma3_tiny wan_tiny field/llama_fp8_block field/h3_int8_convrot; do
      matches "$TPKIT_REFERENCE_DIR/$name" 1e-4 --dtype f32 --mesh tp=2 --activations full
    done
    for mesh in pp=2,tp=2 pp=2,fsdp=2 pp=2,dp=2 pp=3; do
      command=train matches "$TPKIT_REFERENCE_DIR/llama_tiny" 1e-4 --steps 3 --mesh $mesh --microbatches 2
    done
    ;;
  clips)
    both=("$fixtures/h3_diffusers" "$fixtures/h3_clips" both both)
    size=(--width 96 --height 64 --frames 22 --steps 2)
    samples "${both[@]}" 1e-4 "${size[@]}" --dtype f32
    samples "${both[@]}" 1e-4 "${size[@]}" --dtype f32 --mesh sp=2,pp=2 --offload
    samples "${both[@]}" 5e-2 "${size[@]}" --mesh tp=2 --offload --transport staged
    matches "$fixtures/llama_tied" 1e-4 --dtype f32 --mesh tp=2 --generate 12 --offload
    matches "$fixtures/families/wan" 1e-4 --dtype f32 --offload
    ;;
  reference_clips)
    needs_reference
    folder=$TPKIT_REFERENCE_DIR/h3_sampling
    flags=(--width 64 --height 32 --frames 124 --steps 4 --dtype f32)
    samples "$folder" "$folder" text text 1e-4 "${flags[@]}"
    samples "$folder" "$folder" keyframes keyframes 1e-4 "${flags[@]}" --mesh tp=2,pp=2 --offload
    for adapter in lora_comfy lora_diffsynth lora_diffusers lora_kohya; do
      samples "$folder" "$folder" text $adapter 1e-4 "${flags[@]}" --lora "$folder/$adapter.safetensors" --offload
    done
    ;;
  fixtures)
    on_few_ranks "$fixtures/h3_diffusers"
    on_few_ranks "$fixtures/llama_tied" --generate 12
    matches "$fixtures/h3_curve_table" 1e-4 --dtype f32 --mesh tp=2,sp=2,ring=2
    matches "$fixtures/h3_curve_table" 1e-2 --dtype f16 --mesh ring=3
    variant=positioned_ matches "$fixtures/llama_biased" 1e-4 --dtype f32 --mesh sp=2,ring=2
    variant=padded_ matches "$fixtures/llama_biased" 1e-4 --dtype f32 --mesh tp=2,ring=2 --generate 12
    matches "$fixtures/llama_biased" 1e-4 --dtype f32 --mesh tp=2 --transport nccl-native
    TPKIT_SIMULATED_GPUS=1 matches "$fixtures/llama_biased" 1e-4 --dtype f32 --ranks 3 --transport staged
    RANK=0 WORLD_SIZE=1 LOCAL_RANK=0 matches "$fixtures/h3_diffusers" 5e-2 --rendezvous "$work/id"

    # Quantised weights and activations, decoded and on narrow tensor cores, against the CPU.
    for format in fp8 int8 nvfp4; do
      mkdir "$work/$format"
      cp "$fixtures/h3_curve_table/case.safetensors" "$work/$format"
      "$bin/tpkit" convert "$fixtures/h3_curve_table" "$work/$format/model.safetensors" --to $format >/dev/null
      "$bin/tpkit" run "$work/$format" --input "$work/$format/case.safetensors" --activations quantized \
        --output "$work/$format/expected.safetensors" >/dev/null
      for capability in 80 100; do
        TPKIT_SIMULATED_SM=$capability matches "$work/$format" 1e-4 --dtype f32 --mesh tp=2 --activations quantized
      done
    done
    "$bin/tpkit" run "$work/nvfp4" --input "$work/nvfp4/case.safetensors" --activations int8 \
      --output "$work/nvfp4/expected.safetensors" >/dev/null
    matches "$work/nvfp4" 1e-4 --dtype f32 --mesh tp=2 --activations int8

    refuses "--transport staged" env TPKIT_SIMULATED_GPUS=2 "$bin/tpkit_simulated" run --device cuda --ranks 3
    refuses "needs --device cuda" "$bin/tpkit_simulated" run --transport staged
    refuses "no CUDA GPU is available" env CUDA_VISIBLE_DEVICES= "$bin/tpkit" run --device cuda
    ;;
  families)
    for family in mistral qwen2 qwen3 gemma3; do
      matches "$fixtures/families/$family" 1e-4 --dtype f32 --mesh tp=2,ring=2 --generate 12
      matches "$fixtures/families/$family" 5e-2 --dtype bf16 --mesh sp=2
    done
    on_few_ranks "$fixtures/families/wan"
    matches "$fixtures/families/wan_times_by_token" 1e-4 --dtype f32 --mesh pp=2,ring=2

    # The draws, and a training step with windows, against the CPU's.
    cp -r "$fixtures/families/gemma3" "$work"
    on_cpu=("$work/gemma3" --input "$work/gemma3/case.safetensors" --output "$work/gemma3/expected.safetensors")
    drawing=(--generate 6 --temperature 2 --top-k 15 --top-p 0.8 --min-p 0.2 --repetition-penalty 1.5 --seed 3 --no-logits)
    "$bin/tpkit" run "${on_cpu[@]}" "${drawing[@]}" >/dev/null
    matches "$work/gemma3" 0 --dtype f32 --mesh tp=3 "${drawing[@]}"
    for adapter in "" --lora-dropout=0.3; do
      training=(--steps 2 --lr 1e-3 ${adapter:+"$adapter"})
      "$bin/tpkit" train "${on_cpu[@]}" "${training[@]}" >/dev/null
      command=train matches "$work/gemma3" 1e-4 "${training[@]}" --mesh tp=2,ring=2
    done
    ;;
  exact)
    # same_bits ARGUMENT...: --check demands equality with one rank.
    same_bits() {
      echo "$*"
      "$bin/tpkit_simulated" "$@" --device cuda --exact --check >/dev/null
    }
    same_case() { same_bits run "$1" --input "$1/${variant-}case.safetensors" "${@:2}"; }
    matches "$fixtures/llama_tied" 1e-4 --dtype f32 --exact --mesh tp=3 --generate 12
    variant=padded_ same_case "$fixtures/llama_biased" --dtype bf16 --mesh tp=3 --shares 1,3,2 --generate 4
    variant=padded_ same_case "$fixtures/llama_biased" --dtype f16 --mesh ring=3 --generate 4
    same_case "$fixtures/families/gemma3" --dtype f32 --mesh tp=2,ring=2 --generate 6 --top-p 0.8
    same_case "$fixtures/experts/qwen3_moe" --dtype bf16 --mesh tp=2,sp=2 --experts-over tp,sp --generate 4
    same_case "$fixtures/families/wan" --dtype f32 --mesh sp=3
    same_case "$fixtures/h3_diffusers" --dtype bf16 --mesh tp=5
    for format in fp8 int8 nvfp4; do
      "$bin/tpkit" convert "$fixtures/h3_curve_table" "$work/$format.safetensors" --to $format >/dev/null
      same_bits run "$work/$format.safetensors" --input "$fixtures/h3_curve_table/case.safetensors" \
        --dtype f32 --activations quantized --mesh tp=3
    done
    for precision in f32 bf16 fp8; do
      for mesh in tp=1 tp=3 fsdp=2,ring=2; do
        "$bin/tpkit_simulated" train "$fixtures/llama_biased" --device cuda --exact --steps 1 \
          --input "$fixtures/llama_biased/training_case.safetensors" --microbatch-tokens 20 \
          --precision $precision --mesh $mesh --save "$work/$precision-$mesh" >/dev/null
        cmp "$work/$precision"-{tp=1,$mesh}/snapshot.safetensors
      done
    done
    ;;
  waits)
    # waits TOKENS OPTION...: how often two ranks wait for their GPUs, drawing with every filter.
    waits() {
      "$bin/tpkit_simulated" run "$fixtures/${model-llama_tied}" --device cuda --generate "$@" \
        --top-k 15 --top-p 0.8 --no-logits --trace "$work/trace.json" >/dev/null
      grep -c '"name": *"synchronize"' "$work/trace.json"
    }
    once_a_step() {
      local more=$(($(waits 8 "$@") - $(waits 5 "$@")))
      echo "$*: three more steps on two ranks took $more more waits"
      ((more == 3 * 2))
    }
    for axis in tp sp ring pp; do once_a_step --mesh $axis=2; done
    for axis in tp ring; do once_a_step --mesh $axis=2 --exact; done
    model=experts/qwen3_moe once_a_step --mesh tp=2
    ;;
  experts)
    folder=$fixtures/experts
    matches "$folder/qwen3_moe" 1e-4 --dtype f32 --generate 12
    matches "$folder/qwen3_moe" 1e-4 --dtype f32 --mesh tp=3 --generate 12
    matches "$folder/mixtral_fused" 1e-4 --dtype f32 --mesh tp=2,ring=2 --experts-over tp,ring --generate 12
    matches "$folder/mixtral_fused" 5e-2 --dtype bf16 --mesh sp=2 --experts-over sp --offload
    command=train matches "$folder/qwen3_moe" 1e-4 --steps 3 --mesh dp=2,sp=2 --experts-over dp,sp
    command=train matches "$folder/mixtral_fused" 1e-4 --steps 3 --mesh fsdp=2,tp=2
    command=train variant=balanced_ matches "$folder/qwen3_moe" 1e-4 --steps 1 --mesh pp=2,tp=2 --balance-loss 0.5
    ;;
  hybrids)
    folder=$fixtures/hybrids
    for family in gemma4 gemma4_moe gpt_oss deepseek_v3; do
      TPKIT_SIMULATED_COUNTS=1 matches "$folder/$family" 1e-4 --dtype f32 --mesh tp=2 --generate 8 2>"$work/log"
      grep " 10 graphs replayed" "$work/log"
    done
    for family in qwen3_5 qwen3_5_moe gemma4 gemma4_moe gpt_oss deepseek_v3; do
      matches "$folder/$family" 1e-4 --dtype f32 --mesh tp=2,ring=2 --generate 8
      command=train matches "$folder/$family" 1e-4 --steps 3 --mesh sp=2
      "$bin/tpkit_simulated" run "$folder/$family" --input "$folder/$family/case.safetensors" \
        --device cuda --exact --check --dtype bf16 --mesh tp=3 --generate 3 >/dev/null
    done
    ;;
  packed)
    # Against the CPU, with inputs as they are and then rounded.
    for model in "$fixtures"/{int4/llama,gguf/{gpt_oss_mxfp4,{llama,qwen3_5_moe,gemma4}.gguf}}; do
      echo "$model"
      for setting in full:1e-4 as-stored:5e-2; do
        flags=(run "$model" --tokens 9 --generate 5 --dtype f32 --activations "${setting%:*}")
        "$bin/tpkit" "${flags[@]}" --output "$work/want" >/dev/null
        "$bin/tpkit_simulated" "${flags[@]}" --device cuda --ranks 2 --output "$work/got" >/dev/null
        "$bin/tpkit_compare_outputs" "$work/got" "$work/want" "${setting#*:}"
        "$bin/tpkit_simulated" "${flags[@]}" --device cuda --offload --output "$work/got" >/dev/null
        "$bin/tpkit_compare_outputs" "$work/got" "$work/want" "${setting#*:}"
      done
    done
    ;;
  wide_heads)
    # reaches MESH ATTENTION_CALLS: all of those are on tensor cores.
    reaches() {
      TPKIT_SIMULATED_COUNTS=1 matches "$fixtures/families/wide_heads" 5e-2 --dtype bf16 --mesh "$1" \
        --trace "$work/trace.json" 2>&1 | tee "$work/log"
      [[ $(grep -c '"name": *"attention"' "$work/trace.json") == "$2" ]]
      grep -q " $2 on tensor cores" "$work/log"
    }
    reaches tp=2 2
    grep -q "all_gather in portions" "$work/trace.json"
    grep -q "reduce_scatter in portions" "$work/trace.json"
    reaches sp=2 4  # Each rank's two heads go one at a time.
    ;;
  training)
    command=train variant=training_
    for mesh in tp=1 dp=2,tp=2 fsdp=2,sp=2 ring=3 pp=3; do
      matches "$fixtures/llama_tied" 1e-4 --steps 4 --mesh $mesh --microbatches 2
    done
    matches "$fixtures/llama_biased" 1e-4 --steps 4 --mesh pp=2,fsdp=2 --schedule interleaved --recompute
    matches "$fixtures/llama_biased" 1e-4 --steps 4 --mesh tp=2 --transport nccl-native
    # Its heads of 32 go through the tensor cores.
    matches "$fixtures/llama_biased" 5e-2 --steps 4 --mesh ring=2 --precision bf16

    mkdir "$work/adapted"
    cp "$fixtures"/llama_biased/{config.json,model.safetensors,case.safetensors} \
      "$fixtures/adapters/llama/expected.safetensors" "$work/adapted"
    variant='' matches "$work/adapted" 1e-4 --steps 4 --mesh fsdp=2,tp=2 --lora "$fixtures/adapters/llama/peft"

    # FP8 on 33 tokens. Its losses follow transformers' in f32, FP8 tensor cores give what decoding
    # gives, and resuming changes no bit.
    fp8=(train "$fixtures/llama_biased" --input "$fixtures/llama_biased/training_case.safetensors"
         --mesh "dp=2,tp=2" --precision fp8 --device cuda --lr 1e-3)
    for capability in 80 90; do
      TPKIT_SIMULATED_SM=$capability "$bin/tpkit_simulated" "${fp8[@]}" --steps 4 --output "$work/$capability" >/dev/null
    done
    "$bin/tpkit_compare_outputs" "$work/90" "$fixtures/llama_biased/training_expected.safetensors" 5e-2 losses
    "$bin/tpkit_compare_outputs" "$work/90" "$work/80" 2e-2
    "$bin/tpkit_simulated" "${fp8[@]}" --steps 2 --save "$work/straight" >/dev/null
    "$bin/tpkit_simulated" "${fp8[@]}" --steps 1 --save "$work/resumed" >/dev/null
    "$bin/tpkit_simulated" "${fp8[@]}" --steps 1 --save "$work/resumed" --resume "$work/resumed" >/dev/null
    cmp "$work"/{straight,resumed}/snapshot.safetensors
    ;;
  mpi)
    launcher=("${@:3}")
    matches "$fixtures/h3_diffusers" 1e-4 --dtype f32 --transport staged
    matches "$fixtures/llama_tied" 1e-4 --dtype f32 --transport staged --mesh ring=3 --generate 12
    ;;
esac
