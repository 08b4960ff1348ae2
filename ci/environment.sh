# Sourced by the scripts beside it, from the repository's root.

# Packages are compiled as they are first imported, which must not happen in every process.
unset PYTHONDONTWRITEBYTECODE

# make_environment FOLDER REQUIREMENTS: a virtual environment with these pins and this checkout.
# It is left alone while neither the pins nor pyproject.toml change.
make_environment() {
    local folder=$1 requirements=$2 wanted
    wanted=$(cat ci/requirements/*.txt pyproject.toml | cksum)
    [ "$(cat "$folder/.installed" 2>/dev/null)" = "$wanted" ] && return
    echo "Installing $requirements into $folder"
    "${PYTHON:-python3}" -m venv "$folder"
    if ! "$folder/bin/pip" install --no-compile -r "$requirements" -e . >"$folder/install.log" 2>&1; then
        tail -n 30 "$folder/install.log" >&2
        return 1
    fi
    echo "$wanted" >"$folder/.installed"
}
