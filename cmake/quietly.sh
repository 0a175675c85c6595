#!/usr/bin/env bash
# quietly.sh LOG COMMAND...: runs a build with one line of progress, and shows its log only if it
# fails. What the set-up says that it installs is always shown.
set -uo pipefail
log=$1
shift
mkdir -p "$(dirname "$log")"

# A terminal's line is rewritten at each step. Anything else gets it once.
if [[ -t 2 ]]; then erase=$'\r\e[K'; else erase=; fi
progress() { [[ -z $erase ]] || printf '%shalfwatch: building %s' "$erase" "$1" >&2; }
[[ -n $erase ]] || echo "halfwatch: building; the log is in $log" >&2

progress ...
"$@" 2>&1 | tee "$log" | while IFS= read -r line; do
  if [[ $line == "halfwatch: "* ]]; then
    echo "$erase$line" >&2
    progress ...
  elif [[ $line =~ ^\[[\ 0-9/%]+\] ]]; then
    progress "${BASH_REMATCH[0]}"
  fi
done
status=${PIPESTATUS[0]}

printf '%s' "$erase" >&2
if ((status != 0)); then
  cat "$log" >&2
  echo "halfwatch: the build failed; the log above is in $log" >&2
fi
exit "$status"
