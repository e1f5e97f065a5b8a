# shellcheck shell=bash
# Sets LAUNCHER_PYTHON to a Python 3.11 or newer. It is the one task that cannot be left to Python.

python_at_hand() {
    local candidate
    unset PYTHONHOME  # a module's would point every other Python at the wrong library
    for candidate in "${ENV_PATH:-/nonexistent}/bin/python3" "$PLAYBOOK"/{.venv,.env-python}/bin/python3 \
        python3 python3.{12,11,13} "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.1[1-3]*/bin/python3 "$BOOTSTRAP"/bin/python3; do
        LAUNCHER_PYTHON=$(command -v "$candidate") || continue
        if "$LAUNCHER_PYTHON" -Sc 'import tomllib' 2>/dev/null; then
            return 0
        fi
        if [ -n "${PYTHONPATH:-}" ] && "$LAUNCHER_PYTHON" -ESc 'import tomllib' 2>/dev/null; then
            echo "warning: PYTHONPATH holds another Python's own library, so it is ignored" >&2
            unset PYTHONPATH
            return 0
        fi
    done
    return 1
}

# The site's own modules first, then the usual names. Set-up records the one that worked, for jobs to load.
python_from_a_module() {
    local names profile=${SITE:-/nonexistent}
    # shellcheck source=slurm/modules.sh
    source "$PLAYBOOK/slurm/modules.sh" 2>/dev/null || return 1
    while read -ra names; do
        if (module load "${names[@]}" && python_at_hand) >/dev/null 2>&1; then
            module load "${names[@]}" >&2
            export SLOWRUN_PYTHON_MODULE="${names[*]}"
            python_at_hand
            return
        fi
    done < <(
        sed -n 's/^modules *= *\[\(.*\)\].*/\1/p' "$profile" "$PLAYBOOK/slurm/sites/$profile.toml" \
            "$PLAYBOOK"/slurm/sites/*.toml 2>/dev/null | tr -d '",' | grep .
        printf '%s\n' python Python python/3.12 python/3.11 miniforge Miniforge3 miniconda anaconda3 Anaconda3
    )
    return 1
}

python_from_conda() {
    local tool
    tool=$(command -v micromamba || command -v mamba || command -v conda) || return 1
    echo "==> this machine's Python is too old: fetching one into $BOOTSTRAP" >&2
    "$tool" create -qy -p "$BOOTSTRAP" --override-channels -c conda-forge python=3.12 >&2 && python_at_hand
}

find_python() {
    BOOTSTRAP=${XDG_CACHE_HOME:-$HOME/.cache}/slowrun-playbook/python
    python_at_hand || python_from_a_module || { [[ $1 == setup || $1 == demo ]] && python_from_conda; } || {
        echo "error: no Python 3.11 or newer was found. Load a module that has one (see \`module avail python\`)," \
            "or put conda or micromamba on the PATH, and run \`bash setup_env.sh\`" >&2
        exit 1
    }
}
