#!/usr/bin/env bash
# Set up one VM of gcp.yaml: head, gpu or tpu. Ray runs this again whenever the source changes.
set -euo pipefail

kind=$1
packages=()

if [[ $kind == head ]]; then
    packages=(google-api-python-client cryptography) # For the autoscaler.
    disk=/dev/disk/by-id/google-opdiff-results
    if ! mountpoint -q /results; then
        # Only blkid's 2 says that the disk is blank.
        found=0
        sudo blkid --probe "$disk" || found=$?
        if ((found == 2)); then
            sudo mkfs.ext4 -q "$disk"
        fi
        sudo mkdir -p /results
        sudo mount "$disk" /results
        sudo chown "$(id -u):$(id -g)" /results
    fi
fi

export PATH=$HOME/.local/bin:$PATH
command -v uv || curl -LsSf https://astral.sh/uv/0.13.15/install.sh | sh
"$(dirname "$0")/install.sh" "$kind" "$HOME/venv" "${packages[@]}"

# Ray reads .bashrc before each command.
activate="source $HOME/venv/bin/activate"
grep -qxF "$activate" ~/.bashrc || echo "$activate" >>~/.bashrc
