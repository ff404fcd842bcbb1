#!/bin/sh
# Measures docs/performance.md's figures on one Hopper GPU, into benchmarks/results/.
# Usage: run.sh [PART ...], by default all of them. The last, `tables`, needs no GPU.
set -eu
here=$(dirname "$0")
parts="gemm gemm-nn gemm-tn gemm-relu gemm-gelu gemm-silu gemm-swiglu other-shapes
fp8-tensor fp8-row fp8-block grouped-even grouped-skewed sparse
paced paced-fp8 scaled mlp scatter beside host-time first-call tables"

bench() {
    python -m distgemm bench --json "$here/results/$part.json" "$@"
}

suite() {
    bench --suite all --rounds 3 "$@"
}

# Eight large experts, Mixtral's up projections over 8 ranks, and many small experts.
grouped() {
    bench --rounds 3 "$@" --groups 8 --shape 16384x4096x4096 --groups 8 --shape 8192x3584x4096 \
        --groups 32 --shape 16384x7168x2048 --groups 128 --shape 16384x1536x2048
}

# Gemma-2-27B's layers over 4 ranks, at awkward token counts. No constant is fitted to these.
other_shapes() {
    set --
    for layer in 2048x4608 18432x4608 4608x1024 4608x9216; do
        for tokens in 1 16 100 200 333 700 1500; do
            set -- "$@" --shape "${tokens}x$layer"
        done
    done
    bench --op gemm --rounds 3 "$@"
}

measure() {
    case $part in
    gemm) bench --op gemm --suite all ;;
    gemm-nn | gemm-tn) suite --op gemm --layout "${part#gemm-}" ;;
    gemm-relu | gemm-gelu | gemm-silu) suite --op gemm --bias --activation "${part#gemm-}" ;;
    gemm-swiglu) suite --op gemm --activation swiglu ;;
    other-shapes) other_shapes ;;
    fp8-*) suite --op gemm --dtype e4m3 --scaling "${part#fp8-}" ;;
    grouped-even) grouped ;;
    grouped-skewed) grouped --skew ;;
    sparse)
        bench --op gemm --sparse --rounds 3 --shape 8192x8192x8192 --shape 4096x4096x4096 \
            --shape 8192x7168x8192 --shape 2048x7168x8192 --shape 64x7168x8192
        ;;
    paced | scaled) suite --rig "$part" ;;
    paced-fp8) suite --rig paced --dtype e4m3 ;;
    mlp) bench --rig scaled --op mlp --shape 8192x28672x8192 --rounds 3 ;;
    scatter) # on which other libraries' overlap has lost to no overlap at all
        bench --rig scaled --op gemm_reduce_scatter --rounds 3 --shape 16384x2048x16384 \
            --shape 1024x8192x28672 --shape 2048x8192x28672 --shape 4096x8192x28672 \
            --shape 8192x8192x28672
        ;;
    beside) python "$here/beside_another_kernel.py" ;;
    host-time) python -m distgemm run -n 2 "$here/host_time.py" ;;
    first-call) python "$here/first_call.py" ;;
    tables) python "$here/tables.py" ;;
    esac
}

for part; do
    if ! printf '%s\n' $parts | grep -qxF -- "$part"; then
        echo "run.sh: there is no part $part. There are:" $parts >&2
        exit 2
    fi
done
mkdir -p "$here/results"
for part in ${*:-$parts}; do
    measure
done
