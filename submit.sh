#!/usr/bin/env bash
# [SETTING=value ...] bash submit.sh JOB [-- flags for the job's program]. `bash submit.sh help` lists the rest.
set -eo pipefail
PLAYBOOK=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")" && pwd -P)
# shellcheck source=launch/environment/find_python.sh
source "$PLAYBOOK/launch/environment/find_python.sh"
find_python "${1:-}"
exec "$LAUNCHER_PYTHON" -c 'import sys; sys.path.insert(0, sys.argv.pop(1)); sys.path[:] = filter(None, sys.path); from launch.cli import main; main()' "$PLAYBOOK" "$@"
