# shellcheck shell=bash
# Sourced by the other scripts: goes to the project's root, and installs and builds.

set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

cache_folder=${XDG_CACHE_HOME:-$HOME/.cache}/stayline

build_packages=(
  ccache cmake g++ ninja-build pkgconf protobuf-compiler protobuf-compiler-grpc
  libabsl-dev libcli11-dev libeigen3-dev libgmock-dev libgrpc++-dev libgtest-dev libhwy-dev
  libmicrohttpd-dev libprotobuf-dev libspdlog-dev libssl-dev libxxhash-dev nlohmann-json3-dev
  prometheus-cpp-dev zlib1g-dev dataset-fashion-mnist
)

# shellcheck disable=SC2034
benchmark_packages=(libgloo-dev libopenmpi-dev openmpi-bin)

# torchft imports a class that later releases of OpenTelemetry lack.
# shellcheck disable=SC2034
torchft_packages=(torchft==0.2.0 'opentelemetry-sdk==1.39.*' 'opentelemetry-exporter-otlp-proto-http==1.39.*')

# The C++ tests that scripts/test-long runs in place of .ci/run.
# shellcheck disable=SC2034
long_tests='AThousandRebuilds|ASampleThatCrashesItsProcess|LargerThanAnyWindow|MatchTheReference/.*Swallowing'

project_version() { grep -oP '^project\(stayline VERSION \K\S+' CMakeLists.txt; }

# check PROGRAM...: runs it as a stage, between lines that say how it went and how long it took. The
# last of them also goes to the file $STAYLINE_STAGES.
check() {
  local start=$SECONDS status=0 outcome=Passed command
  printf -v command ' %q' "$@"
  printf '\n=== Running:%s\n' "$command"
  "$@" || { status=$? outcome=FAILED; }
  echo "=== $outcome in $((SECONDS - start)) s:$command" | tee -a "${STAYLINE_STAGES:-/dev/null}"
  return $status
}

# alone COMMAND...: lets scripts that run side by side take turns to install.
alone() { flock scripts/common.sh "$@"; }

as_root() { if ((EUID == 0)); then "$@"; else sudo "$@"; fi; }

# isolated COMMAND...: runs it as root, in a network of its own where this host is called localhost.
isolated() {
  need iproute2 util-linux
  # shellcheck disable=SC2016
  as_root env PATH="$PATH" unshare --net --uts \
    sh -c 'ip link set lo up && hostname localhost && exec "$@"' isolated "$@"
}

# need PACKAGE...: on Debian, installs those that are missing. Elsewhere it only lists them.
need() {
  if ! grep -qsx 'ID=debian' /etc/os-release; then
    echo "This is not Debian, so nothing is installed. You need the equivalents of: $*" >&2
    return
  fi
  local package missing=() sudo=()
  for package in "$@"; do
    [[ $(dpkg-query -W -f='${db:Status-Status}\n' "$package" 2>/dev/null | head -n 1) == installed ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  ((EUID == 0)) || sudo=(sudo)
  echo "Installing with ${sudo[*]:+sudo }apt-get: ${missing[*]}" >&2
  alone "${sudo[@]}" apt-get update -qq
  alone "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

# python_tools NAME PACKAGE...: installs them into a virtual environment of that name, and puts it on
# the PATH.
python_tools() {
  need python3-venv
  local folder=$cache_folder/$1
  folder+=-$(python3 -c 'import sys; print(sys.implementation.cache_tag)')
  [[ -x $folder/bin/pip ]] || alone python3 -m venv "$folder"
  alone "$folder/bin/pip" install --quiet --disable-pip-version-check "${@:2}" >&2
  PATH=$folder/bin:$PATH
}

# conda_install FOLDER PACKAGE...: makes that folder an environment of these packages from conda-forge.
conda_install() {
  [[ $(cat "$1/.installed" 2>/dev/null) != "${*:2}" ]] || return 0
  echo "Installing from conda-forge into $1: ${*:2}" >&2
  (python_tools conda 'py-rattler==0.30.*' && python scripts/conda_install.py "$@")
  echo "${*:2}" >"$1/.installed"
}

# debian_source PACKAGE: fetches the source of an installed Debian package, and prints its folder.
debian_source() {
  local source folder
  source=$(dpkg-query -W -f='${source:Package}=${source:Version}\n' "$1" | head -n 1)
  folder=$cache_folder/sources/${source//[:=~]/-}
  echo "$folder"
  [[ ! -d $folder ]] || return 0
  need dpkg-dev
  # The system's apt may know no sources, so this one has lists of its own.
  local work=$cache_folder/sources/apt
  mkdir -p "$work"/{lists/partial,none}
  # shellcheck disable=SC2016
  apt-get indextargets --format 'deb-src $(REPO_URI) $(RELEASE) main' 'Origin: Debian' |
    sort -u >"$work/sources.list"
  local apt=(apt-get -qq -o Dir::Etc::SourceList="$work/sources.list" -o Dir::Cache="$work"
    -o Dir::Etc::SourceParts="$work/none" -o Dir::State::Lists="$work/lists" -o APT::Sandbox::User="$(id -un)")
  local download
  download=$(mktemp -d -p "$work")
  (cd "$download" && "${apt[@]}" update && "${apt[@]}" source "$source" && mv ./*/ "$folder") >/dev/null ||
    return
  rm -r "$download"
}

# pytorch_tools: puts a Python with PyTorch on the PATH, in version $TORCH or else the current one.
pytorch_tools() {
  python_tools "torch${TORCH:+-$TORCH}" "torch${TORCH:+==$TORCH}" numpy grpcio safetensors \
    accelerate datasets lightning peft tensorboard torchmetrics transformers \
    expecttest nanobind nanobind-backend pytest pytest-timeout pytest-xdist mypy==1.18.2
}

# configure FOLDER [CMAKE_FLAG...]
configure() {
  local folder=$1
  shift
  need "${build_packages[@]}"
  # With paths relative to the root, another checkout finds the same results in the cache.
  export CCACHE_BASEDIR=$PWD
  local flags=(--log-level=WARNING)
  [[ -e $folder/CMakeCache.txt ]] || flags+=(-G Ninja)
  ! command -v ccache >/dev/null || flags+=(-DCMAKE_CXX_COMPILER_LAUNCHER=ccache)
  cmake -S . -B "$folder" "${flags[@]}" "$@"
}

# configure_sanitized address|thread: prepares build-address or build-thread, with Clang.
configure_sanitized() {
  need clang-19 libclang-rt-19-dev llvm-19
  export ASAN_SYMBOLIZER_PATH=/usr/bin/llvm-symbolizer-19 UBSAN_OPTIONS=print_stacktrace=1
  export TSAN_OPTIONS="halt_on_error=1 external_symbolizer_path=$ASAN_SYMBOLIZER_PATH"
  configure "build-$1" --preset "$1"
}

# configure_python FOLDER [CMAKE_FLAG...]: configures with the Python package. Once the target
# stayline_python is built, the Python on the PATH imports it.
configure_python() {
  need python3-dev
  pytorch_tools
  configure "$@" -DSTAYLINE_BUILD_PYTHON=ON -DPython_EXECUTABLE="$(command -v python)"
  export PYTHONPATH=$PWD/$1/python
}

# build FOLDER [TARGET...]
build() {
  cmake --build "$1" --parallel "$(nproc)" ${2:+--target} "${@:2}"
}
