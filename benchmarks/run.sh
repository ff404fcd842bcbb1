#!/bin/sh
# Measures docs/performance.md's figures on one Hopper GPU, into benchmarks/results/.
# Usage: run.sh [PART ...], by default all of them. The last, `tables`, needs no GPU.
set -eu
here=$(dirname "$0")
results=${RESULTS:-$here/results}
parts="gemm middle narrow gemm-tn activations invariant fp8-tensor fp8-block grouped sparse ampere
loopback-scatter loopback-scatter-held-out loopback-all-reduce loopback-all-reduce-held-out
loopback-invariant paced paced-held-out scaled scaled-held-out async-tp-2 async-tp-4
decode-1 decode-2 decode-4 decode-8 first-call host-time new-token-count memory layers
sequence-parallel experts fp8-mlp fp8-loss tables"

bench() {
    python -m distgemm bench --json "$results/$part.json" --rounds 11 --turn-seconds 0.003 "$@"
}

local_gemm() {
    bench --op gemm --rounds 17 "$@"
}

rig() {
    case $part in
    *-held-out) suite=held-out ;;
    *) suite=all ;;
    esac
    bench --rig "${part%%-*}" --suite $suite "$@"
}

# The scripts print their figures. The first argument is the number of ranks.
script() {
    launcher=
    [ "$1" = 1 ] || launcher="-m distgemm run -n $1"
    file=$here/$2.py
    shift 2
    figures=$(python $launcher "$file" "$@") # a script that fails leaves the stored ones
    printf '%s\n' "$figures" >"$results/$part.txt"
}

measure() {
    case $part in
    gemm) local_gemm --suite all ;;
    middle | narrow) local_gemm --suite "$part" ;;
    gemm-tn) local_gemm --suite llama-3-70b --layout tn ;;
    activations)
        local_gemm --shape 4096x7168x8192 --shape 512x7168x8192 --activation gelu_tanh \
            --activation geglu --activation geglu_tanh --activation relu2
        ;;
    invariant) local_gemm --suite all --invariant ;;
    fp8-tensor | fp8-block) local_gemm --suite all --dtype e4m3 --scaling "${part#fp8-}" ;;
    grouped) # eight large experts, Mixtral's up projections over 8 ranks, and many small experts
        local_gemm --skew --groups 8 --shape 16384x4096x4096 --groups 8 --shape 8192x3584x4096 \
            --groups 32 --shape 16384x7168x2048 --groups 128 --shape 16384x1536x2048
        ;;
    sparse)
        local_gemm --sparse --shape 8192x8192x8192 --shape 4096x4096x4096 --shape 2048x7168x8192
        ;;
    ampere) local_gemm --suite all --backend ampere --rounds 7 ;;
    loopback-scatter*) rig --op gemm_reduce_scatter ;;
    loopback-all-reduce*) rig --op gemm_all_reduce ;;
    loopback-invariant)
        bench --rig loopback --invariant --shape 512x8192x28672 --shape 4096x8192x28672
        ;;
    paced*) rig ;;
    scaled*) rig --rounds 3 --turn-seconds 0.002 ;;
    async-tp-*)
        bench --ranks "${part##*-}" --rounds 7 --shape 512x14336x8192 --shape 2048x14336x8192 \
            --shape 8192x14336x8192
        ;;
    decode-*) script "${part#decode-}" decode ;;
    first-call) script 1 first_call ;;
    host-time) script 2 host_time ;;
    new-token-count) script 2 new_token_count ;;
    memory) script 2 new_token_count --memory ;;
    layers) script 1 layers ;;
    sequence-parallel) script 2 sequence_parallel ;;
    experts) script 1 experts ;;
    fp8-mlp) script 1 fp8_mlp ;;
    fp8-loss) script 2 fp8_loss --out "$results/fp8-loss.csv" --plot "$results/fp8-loss.png" ;;
    tables) python "$here/tables.py" ;;
    esac
}

for part; do
    if ! printf '%s\n' $parts | grep -qxF -- "$part"; then
        echo "run.sh: there is no part $part. There are:" $parts >&2
        exit 2
    fi
done
mkdir -p "$results"
for part in ${*:-$parts}; do
    measure
done
