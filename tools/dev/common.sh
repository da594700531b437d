# shellcheck shell=bash
# Messages, and the count of results that ends a run.

say() { echo "dev: $*" >&2; }

fail() {
  say "$@"
  exit 1
}

misuse() {
  say "$*; see ./dev --help"
  exit 2
}

have() { command -v "$1" >/dev/null; }

# Sets `scratch` to a directory that is removed when the script ends.
make_scratch() {
  [[ -z ${scratch_made-} ]] || return 0
  scratch=$(mktemp --directory)
  scratch_made=1
  trap 'rm -rf "$scratch"' EXIT
}

tally() { python3 "$root/tools/dev/tally.py" "$@"; }

# counted NAME PROGRAM...: runs a program, and keeps its result for `report_counted` whether or not it fails.
counted() {
  local name=$1 status=0
  shift
  make_scratch
  "$@" 2>&1 | tee "$scratch/output" || status=$?
  tally record "$scratch/results" "$name" "$status" <"$scratch/output"
}

report_counted() { tally sum "$scratch/results"; }
