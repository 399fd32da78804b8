# shellcheck shell=bash
# What the scripts share. They run from the checkout's root.

say() {
    echo "firn: $*" >&2
}

# Builds with the packages in .deps/, if scripts/setup has put any there.
use_local_packages() {
    [ -x .deps/env/bin/cc ] || return 0
    export PATH=$PWD/.deps/env/bin:$PATH CC=$PWD/.deps/env/bin/cc CMAKE_PREFIX_PATH=$PWD/.deps/env
}

# Fails where there is no apt, or no right to use it.
apt_install() {
    local as_root=(env DEBIAN_FRONTEND=noninteractive)
    command -v apt-get >/dev/null || return 1
    if [ "$(id -u)" != 0 ]; then
        command -v sudo >/dev/null || return 1
        say "packages are missing; without sudo they go into this checkout instead"
        sudo -n true 2>/dev/null || { [ -t 0 ] && sudo -v; } || return 1
        as_root=(sudo "${as_root[@]}")
    fi
    say "installing with apt: $*"
    "${as_root[@]}" apt-get -qq update || true # one stale source needn't stop the rest
    "${as_root[@]}" apt-get -qq install --yes --no-install-recommends "$@" >/dev/null
}

# Prints a program that installs conda packages, and fetches micromamba if there is none.
conda_program() {
    command -v micromamba || command -v mamba || command -v conda || {
        local platform=linux-64
        [ "$(uname -m)" = x86_64 ] || platform=linux-$(uname -m)
        local address=https://conda.anaconda.org/conda-forge/$platform/micromamba-2.9.0-0.tar.bz2
        say "fetching micromamba from conda-forge"
        mkdir -p .deps/micromamba
        { curl -fsSL "$address" || wget -qO- "$address"; } | tar -xjC .deps/micromamba bin/micromamba
        echo .deps/micromamba/bin/micromamba
    }
}

# conda_create PREFIX PACKAGES...
conda_create() {
    local program
    program=$(conda_program)
    say "installing from conda-forge into $1: ${*:2}"
    MAMBA_ROOT_PREFIX=${MAMBA_ROOT_PREFIX:-$PWD/.deps/micromamba} "$program" create --yes --quiet \
        --prefix "$1" --override-channels --channel conda-forge "${@:2}"
}

# build FOLDER [CMAKE OPTIONS...]
build() {
    say "building in $1/"
    cmake -B "$@" >/dev/null
    cmake --build "$1" --parallel "$(nproc)" | { grep -vE '^\[ *[0-9]+%\]' || true; }
}

use_local_packages
