#!/usr/bin/env bash
# Everything that needs a GPU, most important first: benchmarks/gpu.sh OUT [--data NAME=PATH] [--set KEY=VALUE] ...
# The options go to the last stage, which continues where it stopped if you run this again.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
out=$1
shift
mkdir -p "$out"

python -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "torch sees no GPU")'
if [ ! -e "$out/benchmark.txt" ]; then
  python -m pytest "$root/tests" -k on_cuda
  (cd "$root" && python -m benchmarks --full training queries attacks) | tee "$out/benchmark.partial"
  mv "$out/benchmark.partial" "$out/benchmark.txt"
fi
python -m splitaudit reproduce table2 --scale paper --out "$out/table2" "$@"
