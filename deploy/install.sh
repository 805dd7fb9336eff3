#!/usr/bin/env bash
# Install the checkout that `ray up` copied to this node. Usage: install.sh head|worker
set -euo pipefail
cd ~/.pcmil
chmod 700 .
chmod 600 hf-token

# Machines that share a home folder take turns, and only the first has anything to do.
exec 9>install.lock
flock 9

# Ray's objects are pickles, so a worker takes the head's version of every package.
pins=/dev/null
[[ $1 == head ]] || pins=versions.txt
state() { find src -type f -not -name '*.pyc' -print0 | sort -z | xargs -0 sha256sum versions.txt; }
touch versions.txt
[[ ! -f installed || $(state) != "$(<installed)" ]] || exit 0

if [[ ! -x venv/bin/python ]]; then
    python=${PCMIL_PYTHON:-python3}
    if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
        echo "pcmil needs Python 3.11+ on $(hostname). Export PCMIL_PYTHON in its ~/.bashrc." >&2
        exit 1
    fi
    "$python" -m venv venv || { rm -rf venv; exit 1; }
fi
venv/bin/python -m pip install --quiet --constraint "$pins" './src[cluster]'
[[ $1 != head ]] || venv/bin/python -m pip list --format freeze --exclude pcmil >versions.txt

# `ray down` and `ray exec` call a bare `ray`. The account's own `python` stays as it is.
mkdir -p bin
ln -sf ../venv/bin/ray bin/ray
line='export PATH="$PATH:$HOME/.pcmil/bin"'
grep -qsxF "$line" ~/.bashrc || printf '\n%s\n' "$line" >>~/.bashrc
state >installed
