#!/bin/bash
# Prepares an account without root, and can be repeated. environment.yml arrives on stdin.
# The caller sets conda_dir, installer (its URL, up to the platform), and the arrays target and tools.
# shellcheck disable=SC2154
set -eo pipefail

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cat >"$scratch/environment.yml"
exec </dev/null
export PATH=$conda_dir/bin:$PATH CONDA_SOLVER=libmamba CONDA_ALWAYS_YES=true

fail() {
    echo "$1"
    exit 1
}

download() {
    if type -P curl >/dev/null; then
        curl --fail --silent --show-error --location --connect-timeout 30 --retry 2 --output "$2" "$1"
    else
        wget --quiet --timeout=30 --tries=3 --output-document="$2" "$1"
    fi || fail "$1 could not be downloaded. --mirror names another source."
}

# This mark tells a half-made installation, which may be replaced, from a folder of the user's.
unfinished=$conda_dir.unfinished
if [[ -e $unfinished ]] || ! type -P conda >/dev/null; then
    if [[ ! -e $unfinished && -n $(ls -A "$conda_dir" 2>/dev/null) ]]; then
        fail "$conda_dir holds other files. Choose an empty folder with --conda-dir."
    fi
    url=$installer-Linux-$(uname -m).sh
    echo "Downloading $url"
    download "$url" "$scratch/miniforge.sh"
    download "$url.sha256" "$scratch/published"
    if [[ $(sha256sum <"$scratch/miniforge.sh" | head -c 64) != "$(head -c 64 "$scratch/published")" ]]; then
        fail "The installer does not match its published checksum, so it was not run."
    fi
    mkdir -p "$(dirname "$conda_dir")"
    touch "$unfinished"
    bash "$scratch/miniforge.sh" -b -u -p "$conda_dir"
    rm "$unfinished"
fi
echo "Using $(type -P conda)"

if ((${#target[@]})); then
    conda env update "${target[@]}" --file "$scratch/environment.yml"
fi

missing=()
for tool in "${tools[@]}"; do
    [[ -x $HOME/.local/bin/$tool ]] || type -P "$tool" >/dev/null || missing+=("$tool")
done
if ((${#missing[@]})); then
    # An environment of their own, since a site's conda is read-only, and links that work in any other.
    prefix=$HOME/.local/share/ec2ddp-tools
    [[ -d $prefix/conda-meta ]] && action=install || action=create
    conda "$action" --quiet --prefix "$prefix" --override-channels --channel conda-forge "${missing[@]}"
    mkdir -p "$HOME/.local/bin"
    for tool in "${missing[@]}"; do
        ln -sf "$prefix/bin/$tool" "$HOME/.local/bin/$tool"
    done
    echo "Linked ${missing[*]} into ~/.local/bin"
fi
