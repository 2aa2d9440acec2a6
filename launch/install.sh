#!/usr/bin/env bash
# Install this checkout, for one kind of node, into a virtual environment. Needs uv.
set -euo pipefail

usage() {
    echo "usage: install.sh head|gpu|tpu VENV [MORE_PACKAGES...]" >&2
    exit 2
}

(($# >= 2)) || usage
case $1 in
head) packages=() ;;
# PyTorch's wheel brings CUDA 13, which JAX then shares.
gpu) packages=("jax[cuda13]" torch) ;;
tpu) packages=("jax[tpu]") ;;
*) usage ;;
esac
venv=$2
shift 2

checkout=$(cd "$(dirname "$0")/.." && pwd)
# Built from a copy, because a stale build/ in the checkout would put deleted modules in the wheel.
copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
cp -R "$checkout"/{pyproject.toml,README.md,opdiff} "$checkout/launch/constraints.txt" "$copy"

# Ray wants one Python on all nodes, down to the patch number.
uv venv --allow-existing --python "${OPDIFF_PYTHON:-3.11.13}" "$venv"
uv pip install --python "$venv/bin/python" --compile-bytecode --constraint "$copy/constraints.txt" \
    --reinstall-package opdiff "$copy" "ray[default]" "${packages[@]}" "$@"
install "$checkout/launch/until-finished.sh" "$venv/bin/until-finished"
