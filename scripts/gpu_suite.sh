#!/usr/bin/env bash
# Everything that needs a GPU, in one run: the tests, the benchmarks, the papers' next cells, and then pretraining.
# Usage: scripts/gpu_suite.sh DATA OUTPUT_DIRECTORY [PRETRAINING_SECONDS]. DATA holds corpus/ and ltsf/.
# A failed stage does not stop the others.
cd "$(dirname "$0")/.." || exit
data=${1:?data directory} output=${2:?output directory} seconds=${3:-600}
mkdir -p "$output"

pretrain() {
    local recipe=$1
    shift
    python -m accelerate.commands.launch --config_file configs/accelerate/one-gpu.yaml scripts/pretrain.py \
        "configs/pretrain/$recipe.yaml" --output_dir "$output/$recipe" "$@" >"$output/$recipe.log" 2>&1
}

reproduce() {
    local recipe=$1 model=$2 sets=$3 directory=$output/$1-$3
    shift 3
    timeout 420 python scripts/reproduce.py "configs/supervised/$recipe.yaml" --models "$model" --sets "$sets" \
        --data_root "$data/ltsf" --output_dir "$directory" "$@" >"$directory.log" 2>&1
}

python -m pytest tests/backends -m gpu -q --tb=short >"$output/tests.log" 2>&1 &
HF_TSFM_TEST_DEVICE=cuda python -m pytest tests/models/contract -n 8 -q --tb=short >"$output/contract.log" 2>&1
wait

python scripts/benchmark.py cuda --profile >"$output/benchmark.log" 2>&1
pretrain timesfm-small --max_steps 300 --warmup_steps 100 --batch_size 4096 --compile true --validation_windows 256

for name in ETTm2 ETTm1 weather; do
    reproduce patchtst PatchTST/42 "$name" --epochs 30 --patience 5 &
    reproduce cats CATS/96 "$name" &
done
wait

pretrain mini --data_root "$data/corpus" --time_limit "$seconds"
