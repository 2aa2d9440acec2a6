#!/usr/bin/env bash
# Run a command again while it exits with 3, by which opdiff says that the same command goes on.
set -u

# opdiff also exits with 3 when it is interrupted, and that must end the loop.
trap 'exit 3' INT TERM

attempts=${OPDIFF_ATTEMPTS:-5}
for ((attempt = 1; ; attempt++)); do
    "$@"
    code=$?
    if ((code != 3 || attempt >= attempts)); then
        exit "$code"
    fi
    echo "until-finished: attempt $attempt of $attempts did not finish; going on." >&2
    sleep "${OPDIFF_PAUSE:-30}"
done
