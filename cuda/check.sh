#!/usr/bin/env bash
# make gpu-check: builds against the torch of python3, runs all that needs a GPU, offline, and ends
# with a table for docs/limits.md. It fails if anything fails, is skipped or runs out of time.
# make gpu-deps (--download): run first, on a Debian or Ubuntu machine that has a network.
# cuda/check.sh <check>...: builds, and runs only those checks.
#
# REHEARSE=1  go through without a GPU: run the CPU's variants, and list what is skipped
# PYTHON      the interpreter, with torch, pytest, transformers and its headers (python3)
# GPU_BUILD   the build folder, which gets each check's log in results/ (build/gpu)
set -euo pipefail
cd "$(dirname "$0")/.."
deps=$PWD/build/gpu-deps
build=$(realpath -m "${GPU_BUILD:-build/gpu}")
results=$build/results

if [[ ${1:-} == --download ]]; then
  mkdir -p "$deps" && cd "$deps"
  shared=(libhwy-dev libbenchmark-dev libzip-dev)
  mapfile -t runtimes < <(apt-cache depends "${shared[@]}" | grep -oE 'lib(hwy|benchmark|zip)[0-9][a-z0-9.]*' | sort -u)
  apt-get download "${shared[@]}" "${runtimes[@]}" nlohmann-json3-dev libgtest-dev libgmock-dev
  for package in *.deb; do dpkg -x "$package" . && rm "$package"; done
  rm -rf usr/share/{doc,man}
  cp "$(c++ -print-file-name=libbacktrace.a)" usr/lib
  cp "$(c++ -print-file-name=include/backtrace.h)" usr/include
  echo "halfwatch: take build/gpu-deps along with the tree"
  exit
fi

fail() { echo "halfwatch: $*" >&2 && exit 1; }

all=(cpp cpp-dead-context memcheck racecheck python-cases python-models python-compiled python-package benchmarks)
chosen=" ${*:-${all[*]}} "
for check in $chosen; do
  [[ " ${all[*]} " == *" $check "* ]] || fail "there is no check $check; choose from: ${all[*]}"
done
is_chosen() { [[ $chosen == *" $1 "* ]]; }

gpu_tests='*/gpu:Gpu.*'
devices=(--device cuda)
rehearsal=()
if nvidia-smi -L >/dev/null 2>&1; then
  architecture=native
  export HALFWATCH_REQUIRE_GPU=1
elif [[ -n ${REHEARSE:-} ]]; then
  architecture=90
  gpu_tests+=':*/late'
  devices+=(--device cpu)
  rehearsal=(--rehearsal)
else
  fail "this machine has no GPU; REHEARSE=1 runs the rest"
fi

found=$("${PYTHON:-python3}" -c '
import importlib.util as u, sys
missing = [name for name in ("torch", "pytest", "transformers") if u.find_spec(name) is None]
if missing:
    sys.exit(sys.executable + " lacks " + ", ".join(missing))
print(sys.executable, u.find_spec("torch").submodule_search_locations[0], sep="\n")') ||
  fail "set PYTHON to an interpreter with torch, pytest and transformers"
{ read -r python && read -r torch; } <<<"$found"
if [[ -z ${CMAKE_GENERATOR:-} ]] && command -v ninja >/dev/null; then export CMAKE_GENERATOR=Ninja; fi

# Deadlines are seconds from the start on 16 cores, and stretch on fewer.
cores=$(env -u OMP_NUM_THREADS nproc)
stretch=$(((cores + 15) / cores))

# start <check> <deadline> <command...>: runs it in the background, and leaves its log, and its exit
# status and seconds, in $results. summary.py judges those and any .xml or .json beside them.
start() {
  local check=$1 left=$(($2 * stretch - SECONDS)) began=$SECONDS status=0
  shift 2
  echo "== $check"
  {
    timeout --kill-after=5 $((left > 0 ? left : 1)) "$@" >"$results/$check.log" 2>&1 &
    trap 'kill $!' TERM
    wait $! || status=$?
    echo "$status $((SECONDS - began))" >"$results/$check.status"
    echo "== $check: exit status $status after $((SECONDS - began)) s"
  } &
  checks+=("$check")
}

finish() {
  wait
  exec "$python" cuda/summary.py "${rehearsal[@]}" "$results" "${checks[@]}"
}

# prepare <check> <command...>: a step that the rest cannot do without.
prepare() {
  start "$1" 300 "${@:2}"
  wait
  [[ $(<"$results/$1.status") == "0 "* ]] || finish
}

# gtest <check> <filter> [<launcher>...]
gtest() {
  is_chosen "$1" || return 0
  start "$1" 500 "${@:3}" "$build/bin/halfwatch_tests" --gtest_filter="$2" --gtest_output="xml:$results/$1.xml"
}

# pytest <check> <file> [<option>...]
pytest() {
  is_chosen "$1" || return 0
  start "$1" 500 env PYTHONPATH="$build/site" PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 "$python" -m pytest -v \
    --tb=short -p no:cacheprovider --basetemp="$build/tmp/$1" --junitxml="$results/$1.xml" \
    "${devices[@]}" "tests/$2" "${@:3}"
}

checks=()
trap 'jobs -pr | xargs -r kill; exit 130' INT TERM
rm -rf "$results" "$build/site"
mkdir -p "$results" "$build/site" "$build/tmp"
cp -r python/halfwatch "$build/site"
# The installed binding has no path to the copied libraries.
for folder in "$deps"/usr/lib/*-linux-*; do
  [[ ! -d $folder ]] || export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$folder
done

prepare configure cmake --preset release -B "$build" -DLibTorch_ROOT="$torch" -DCMAKE_PREFIX_PATH="$deps/usr" \
  -DFETCHCONTENT_FULLY_DISCONNECTED=ON -DHALFWATCH_BUILD_CLI=OFF -DHALFWATCH_BUILD_PYTHON=ON \
  -DPython_EXECUTABLE="$python" -DHALFWATCH_CUDA=ON -DCMAKE_CUDA_ARCHITECTURES="$architecture"
prepare build cmake --build "$build" -j "$cores" --target halfwatch_tests halfwatch_gpu_bench halfwatch_python
prepare install sh -c 'cmake "$@" && cmake "$@" --component python' - --install "$build" --prefix "$build/site/halfwatch"

# The tests share the cores, so their idle OpenMP threads must not spin.
export OMP_WAIT_POLICY=passive
gtest cpp "$gpu_tests"
gtest cpp-dead-context 'GpuDeathTest.*'
if [[ $architecture == native ]]; then
  # Only our own kernels are checked. Without the caching allocator, a read past a tensor shows.
  ours=(--kernel-name kns=halfwatch --error-exitcode 1)
  scans='Isa/Scan.OneOdd*/gpu:Isa/Scan.Random*/gpu:Isa/Scan.Large*/gpu'
  gtest memcheck "$scans:Scanners/Verdict.*/gpu" \
    env PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck "${ours[@]}"
  gtest racecheck "$scans" compute-sanitizer --tool racecheck "${ours[@]}"
else
  for check in memcheck racecheck; do ! is_chosen $check || checks+=("$check"); done
fi
pytest python-cases cases/test_cases.py -k every_device
pytest python-models devices/test_gpu.py -k 'not probed_package and not torch_compile'
pytest python-compiled devices/test_gpu.py -k torch_compile
pytest python-package devices/test_gpu.py -k probed_package
wait
unset OMP_WAIT_POLICY

if is_chosen benchmarks; then
  start benchmarks 570 "$build/bin/halfwatch_gpu_bench" --benchmark_out="$results/benchmarks.json"
fi
finish
