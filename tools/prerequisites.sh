#!/bin/sh
# prerequisites.sh PYTHON CXX: if building greta needs a system package, print the line that installs it.
python=$1 compiler=$2
apt='' dnf='' pacman=''

if ! command -v "${compiler%% *}" >/dev/null; then
    apt=' g++' dnf=' gcc-c++' pacman=' gcc'
fi
if ! "$python" -c 'import ensurepip, venv' 2>/dev/null; then
    apt="$apt python3-venv" dnf="$dnf python3" pacman="$pacman python"
elif ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))'; then
    echo "greta needs Python 3.10 or newer. Name one, as in: make PYTHON=python3.12" >&2
    exit 1
fi
[ -z "$apt" ] && exit 0

if command -v dnf >/dev/null; then
    line="sudo dnf install$dnf"
elif command -v pacman >/dev/null; then
    line="sudo pacman -S$pacman"
elif command -v xcode-select >/dev/null; then
    line="xcode-select --install"
else
    line="sudo apt install$apt"
fi
echo "A system package is missing. Install it with: $line" >&2
exit 1
