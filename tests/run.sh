#!/usr/bin/env bash
# bash tests/run.sh [--slow] [pytest's arguments]. It sets up what it needs in ENV_PATH, by default .venv.
set -eo pipefail
cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.."
export ENV_PATH=${ENV_PATH:-$PWD/.venv}
# Nothing goes to the user's home, and no cluster is asked anything.
export SLOWRUN_TEST_CACHE=$PWD/.test_cache
SITE=generic BACKEND=local CACHE_DIR=$SLOWRUN_TEST_CACHE EXTRAS=s3,ray,test,lint bash setup_env.sh | sed '/^Next:/,$d'
# One more worker than two cores, as the tests of Slurm mostly wait. tests/conftest.py orders the files.
exec "$ENV_PATH/bin/python3" -m pytest --numprocesses=3 --dist=loadfile --no-loadscope-reorder "$@"
