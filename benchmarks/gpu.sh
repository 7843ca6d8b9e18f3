#!/usr/bin/env bash
# Everything that needs a GPU, in parts, the most valuable first:
#   benchmarks/gpu.sh OUT [PART ...] [--data NAME=PATH] [--set KEY=VALUE] ...
# A finished part leaves OUT/PART.txt and is not run again. The parts of Table 2 take the options, and continue where
# they were stopped. PYTHON names the interpreter.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-python3}
out=${1:?give a folder for the results}
shift
parts=()
while [[ $# -gt 0 && $1 != -* ]]; do
  parts+=("$1")
  shift
done
[[ ${#parts[@]} -gt 0 ]] || parts=(tests throughput attacks frozen scratch)

run_part() {
  local part=$1
  shift
  case $part in
    tests) "$python" -m pytest --numprocesses 4 "$root/tests/integration/deployment/test_cuda.py" ;;
    throughput) (cd "$root" && "$python" -m benchmarks --full training queries) ;;
    attacks) (cd "$root" && "$python" -m benchmarks --full attacks) ;;
    frozen | scratch)
      "$python" -m splitaudit reproduce table2 --scale paper --out "$out/table2" --set "sweep.only=[\"$part\"]" "$@"
      ;;
    *) echo "there is no part $part: choose from tests, throughput, attacks, frozen and scratch" >&2 && return 2 ;;
  esac
}

"$python" -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "torch sees no GPU")'
mkdir -p "$out"
for part in "${parts[@]}"; do
  [[ -e $out/$part.txt ]] && continue
  run_part "$part" "$@" | tee "$out/$part.partial"
  mv "$out/$part.partial" "$out/$part.txt"
done
