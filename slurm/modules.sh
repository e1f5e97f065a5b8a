# shellcheck shell=bash
# `module` is a shell function, and a batch shell may not have inherited it.
for modules_init in "${MODULESHOME:-/nonexistent}/init/bash" /etc/profile.d/{z00_lmod,lmod,modules}.sh \
    /usr/share/lmod/lmod/init/bash /cvmfs/soft.computecanada.ca/config/profile/bash.sh; do
    if ! type module >/dev/null 2>&1 && [ -r "$modules_init" ]; then
        # shellcheck source=/dev/null
        source "$modules_init"
    fi
done
type module >/dev/null 2>&1 || { echo "error: this machine has no \`module\` command: check SITE" >&2 && false; }
