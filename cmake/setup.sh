#!/usr/bin/env bash
# The Makefile's set-up steps. Only `torch` writes to standard output: the folder of the LibTorch.
set -euo pipefail
cd "$(dirname "$0")/.."
: "${VENV:=.venv}" "${TORCH:=}" "${LIBTORCH:=}" "${PYTHON3:=python3}"
requirement=torch==${TORCH:-2.16.0}

declare -A packages=(
  [python]="transformers==5.27.1;python_version>='3.11' transformers==5.20.2;python_version<'3.11' numpy pillow scikit-build-core"
  [test]="pytest pytest-xdist expecttest hypothesis highspy onnx onnx-ir onnxscript onnxruntime tqdm torchao==0.18.0 accelerate lightning prometheus-client"
  [stock]="diffusers==0.44.0 timm==1.0.32 sentence-transformers==6.3.0"
  [lint]="clang-format==22.1.8 clang-tidy==22.1.8 ruff==0.17.8 mypy==2.5.0"
  [docs]="sphinx~=9.0 breathe~=5.1 myst-parser~=5.2 sphinx-autoapi~=3.9 sphinx-book-theme~=1.4"
)

say() { echo "halfwatch: $*" >&2; }
fail() { say "$*"; exit 1; }

# The Makefile puts $VENV first on the PATH, for its tools; python3 here means the user's own.
PATH=${PATH#"$(realpath -m "$VENV")/bin:"}:$(realpath -m "$VENV")/bin

torch_of() {
  "$1" -c "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])" 2>/dev/null
}

make_venv() {
  [[ ! -x $VENV/bin/pip ]] || return 0
  "$PYTHON3" -c "import ensurepip" 2>/dev/null || system_packages python3-venv
  "$PYTHON3" -m venv "$VENV" >&2 || fail "$PYTHON3 cannot make a virtual environment: install python3-venv"
}

install_with_pip() {
  make_venv
  say "installing $* into $VENV"
  "$VENV/bin/python" -m pip install --quiet --disable-pip-version-check "$@" >&2
}

# The small libraries, from Debian's packages where that needs no password. CMake fetches the rest.
system_packages() {
  command -v dpkg-query >/dev/null && command -v apt-get >/dev/null || return 0
  local missing=()
  for package in "$@"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  if ((EUID == 0)); then
    say "installing ${missing[*]} with apt-get"
    { apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "${missing[@]}"; } >/dev/null ||
      say "that failed; going on without them"
  else
    say "not installed: ${missing[*]} (CMake fetches the libraries among them)"
  fi
}

find_torch() {
  if [[ -n $LIBTORCH ]]; then
    [[ -e $LIBTORCH/lib/libtorch_cpu.so ]] || fail "LIBTORCH=$LIBTORCH has no lib/libtorch_cpu.so"
    realpath "$LIBTORCH"
  elif torch_of "$VENV/bin/python"; then
    [[ -z $TORCH ]] || "$VENV/bin/python" -m pip install --quiet --dry-run --no-deps --no-index "$requirement" &>/dev/null ||
      fail "$VENV has another torch than $TORCH: pass VENV=<a new folder>"
  elif [[ -n $TORCH ]] || ! torch_of "$PYTHON3"; then
    install_with_pip "$requirement"
    torch_of "$VENV/bin/python"
  fi
}

# Makes the chosen torch the one that $VENV imports, without copying it.
share_torch() {
  local torch site
  torch=$(find_torch)
  if [[ ! -e $torch/__init__.py ]]; then  # a C++ LibTorch; exporting a model needs Python's too
    torch_of "$VENV/bin/python" >/dev/null || install_with_pip "$requirement"
    return
  fi
  make_venv
  if ! torch_of "$VENV/bin/python" >/dev/null; then
    site=$("$VENV/bin/python" -c "import sysconfig; print(sysconfig.get_path('purelib'))")
    dirname "$torch" >"$site/users_torch.pth"
  fi
  [[ $(realpath "$(torch_of "$VENV/bin/python")") == "$(realpath "$torch")" ]] ||
    fail "$VENV has another torch than $torch: pass VENV=<a new folder>"
}

case $1 in
  torch)
    command -v "${CXX:-c++}" >/dev/null || system_packages g++
    system_packages libhwy-dev nlohmann-json3-dev libcli11-dev libzip-dev libgtest-dev libgmock-dev libbenchmark-dev
    cmake_version=$(PATH=$VENV/bin:$PATH cmake --version 2>/dev/null | grep -oE '[0-9]+\.[0-9]+' | head -1 || true)
    if [[ $(printf '3.25\n%s\n' "${cmake_version:-0}" | sort -V | head -1) != 3.25 ]]; then
      install_with_pip cmake
    fi
    torch=$(find_torch)
    [[ -e $torch/include/fmt ]] || system_packages libfmt-dev
    echo "$torch"
    ;;
  has-python) [[ -e $(find_torch)/__init__.py ]] ;;
  python-headers)
    header=$("$VENV/bin/python" -c "import sysconfig; print(sysconfig.get_path('include'))")/Python.h
    [[ -e $header ]] || system_packages python3-dev
    [[ -e $header ]] || fail "the binding needs $header: install python3-dev"
    ;;
  pip | tools)  # tools need no torch
    [[ $1 == tools ]] || share_torch
    for group in "${@:2}"; do
      stamp=$VENV/.halfwatch-$group
      [[ $(cat "$stamp" 2>/dev/null) == "${packages[$group]}" ]] && continue
      same_torch=()  # or timm's torchvision would bring its own
      [[ $group != stock ]] || same_torch=("$("$VENV/bin/python" -c "import torch; print('torch==' + torch.__version__.partition('+')[0])")")
      # shellcheck disable=SC2086
      install_with_pip ${packages[$group]} "${same_torch[@]}"
      echo "${packages[$group]}" >"$stamp"
    done
    ;;
  install)
    # pip installs the Python files and CMake what is already built, so nothing compiles twice.
    install_with_pip --no-deps --no-build-isolation --force-reinstall --config-settings=wheel.cmake=false .
    package=$("$VENV/bin/python" -c "import sysconfig; print(sysconfig.get_path('platlib'))")/halfwatch
    cmake --install "$2" --prefix "$package" >/dev/null
    cmake --install "$2" --prefix "$package" --component python >/dev/null
    ;;
  promtool)  # unpacked, since to install its package would start a server
    command -v promtool >/dev/null && exit
    folder=$(mktemp -d)
    trap 'rm -rf "$folder"' EXIT
    download() { (cd "$folder" && apt-get download -qq prometheus) &>/dev/null; }
    if download || { apt-get update -qq &>/dev/null && download; }; then
      make_venv
      dpkg-deb --extract "$folder"/prometheus_*.deb "$folder/files"
      install "$folder/files/usr/bin/promtool" "$VENV/bin"
    else
      say "not installed: promtool"
    fi
    ;;
  system) system_packages "${@:2}" ;;
  *) fail "unknown step $1" ;;
esac
