#!/usr/bin/env bash
# Everything that needs a GPU, in parts, the most valuable first:
#   benchmarks/gpu.sh OUT [PART ...]
#
#   tests              the CUDA tests
#   training           the paper's 200 epochs at N=5, with ten clients
#   n8, n5, n2         the paper's five attacks on that victim, at each cut of Table 2
#   throughput         rows a second in training and in queries
#   frozen, scratch    each half of Table 2 by the authors' own recipes, which takes many calls
#
# A part is stopped after SECONDS_EACH (570), and the script then exits with 124. Call it again to go on from the last
# epoch or attack. A finished part leaves OUT/PART.txt and is not run again.
# CIFAR10 and CIFAR100 name your own copies of the data, and PYTHON the interpreter. With REHEARSE=1 every part is tiny
# and needs no download, and its figures mean nothing.
set -euo pipefail
mkdir -p "${1:?give a folder for the results}"
out=$(cd "$1" && pwd)
shift
[[ $# -gt 0 ]] || set -- tests training n8 n5 n2 throughput frozen scratch
python=${PYTHON:-python3}
cifar10=${CIFAR10:+$(realpath "$CIFAR10")} cifar100=${CIFAR100:+$(realpath "$CIFAR100")}
cd "$(dirname "$0")/.."

settings=(--set "data.source=${cifar10:-cifar10}")
attacks=(--set "attack.gm.data=${cifar100:-cifar100}")
presets=(--scale paper ${cifar10:+--data "cifar10=$cifar10"} ${cifar100:+--data "cifar100=$cifar100"})
tests=(tests/integration/deployment/test_cuda*.py)
throughput=(--full)
if [[ ${REHEARSE:-} ]]; then
  settings=(--set data.source=digits --set data.train_images=256 --set data.test_images=64 --set model.width=0.0625
    --set training.epochs=2 --set training.clients=2)
  attacks=(--set attack.gm.data=digits --set 'attack.*.queries=100' --set 'attack.*.fit={steps=2,cache=0}'
    --set attack.train.samples=20 --set attack.softtrain.samples=20)
  presets=(--scale smoke)
  tests+=(-k step)
  throughput=(--width 0.0625)
fi

limited() { timeout --signal INT --kill-after 20 "${SECONDS_EACH:-570}" "$python" -m "$@"; }

run_part() {
  case $1 in
    tests) limited pytest --numprocesses auto --maxprocesses 8 "${tests[@]}" ;;
    training)
      limited splitaudit run benchmarks/gpu.toml --out "$out/$1" --resume "${settings[@]}" --set 'attack=[]'
      "$python" -m benchmarks.goals "$out/$1"
      ;;
    n8 | n5 | n2)
      [[ -e $out/training.txt ]] || { echo "$1 needs the victim of the part called training" >&2 && return 2; }
      limited splitaudit run benchmarks/gpu.toml --out "$out/$1" --resume "${settings[@]}" "${attacks[@]}" \
        --set "model.weights=$out/training/victim.safetensors" --set "model.server_layers=${1#n}"
      "$python" -m benchmarks.goals "$out/$1"
      ;;
    throughput) limited benchmarks "${throughput[@]}" training queries ;;
    frozen | scratch) limited splitaudit reproduce table2 --out "$out/table2" --set "sweep.only=[\"$1\"]" "${presets[@]}" ;;
    *) echo "there is no part $1: see the top of $0" >&2 && return 2 ;;
  esac
}

"$python" -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "torch sees no GPU")'
for part in "$@"; do
  [[ -e $out/$part.txt ]] && continue
  run_part "$part" | tee "$out/$part.partial"
  mv "$out/$part.partial" "$out/$part.txt"
done
