#!/usr/bin/env bash
# make gpu-check: builds against the torch of python3 and runs all that needs a GPU, offline.
# make gpu-deps (--download): run first, on a Debian or Ubuntu machine that has a network.
# REHEARSE=1 lets it go through without a GPU, skipping what needs one.
set -euo pipefail
cd "$(dirname "$0")/.."
deps=$PWD/build/gpu-deps
build=${GPU_BUILD:-build/gpu}

if [[ ${1:-} == --download ]]; then
  mkdir -p "$deps" && cd "$deps"
  runtimes=$(apt-cache depends libhwy-dev libbenchmark-dev | grep -oE 'lib(hwy|benchmark)[0-9][a-z0-9.]*' | sort -u)
  # shellcheck disable=SC2086
  apt-get download libhwy-dev nlohmann-json3-dev libgtest-dev libgmock-dev libbenchmark-dev $runtimes
  for package in *.deb; do dpkg -x "$package" . && rm "$package"; done
  cp "$(c++ -print-file-name=libbacktrace.a)" usr/lib
  cp "$(c++ -print-file-name=include/backtrace.h)" usr/include
  echo "halfwatch: take build/gpu-deps along with the tree"
  exit
fi

torch=${LIBTORCH:-$(python3 -c "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])")}
if nvidia-smi -L >/dev/null 2>&1; then
  architecture=native
  export HALFWATCH_REQUIRE_GPU=1
elif [[ -n ${REHEARSE:-} ]]; then
  architecture=90
else
  echo "halfwatch: this machine has no GPU; REHEARSE=1 runs the rest" >&2
  exit 1
fi

cmake --preset release -B $build -DLibTorch_ROOT="$torch" -DCMAKE_PREFIX_PATH="$deps/usr" \
  -DFETCHCONTENT_FULLY_DISCONNECTED=ON -DHALFWATCH_BUILD_CLI=OFF -DHALFWATCH_CUDA=ON \
  -DCMAKE_CUDA_ARCHITECTURES=$architecture
cmake --build $build -j "$(nproc)" --target halfwatch_tests halfwatch_gpu_bench

tests=$build/bin/halfwatch_tests
status=0
step() {
  echo "== $*"
  "$@" || { status=1 && echo "== FAILED: $*"; }
}

step $tests --gtest_brief=1
if [[ -n ${HALFWATCH_REQUIRE_GPU:-} ]]; then
  # Only our own kernels are checked. Without the caching allocator, a read past a tensor shows.
  ours=(--kernel-name kns=halfwatch --error-exitcode 1)
  scans='Isa/Scan.OneOdd*/gpu:Isa/Scan.Random*/gpu:Isa/Scan.Large*/gpu'
  step env PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck "${ours[@]}" \
    $tests --gtest_brief=1 --gtest_filter="$scans:Scanners/Verdict.*/gpu"
  step compute-sanitizer --tool racecheck "${ours[@]}" $tests --gtest_brief=1 --gtest_filter="$scans"
else
  echo "== SKIPPED: compute-sanitizer, and the GPU's share of the tests and benchmarks"
fi
step $build/bin/halfwatch_gpu_bench
exit $status
