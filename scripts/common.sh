# Sourced by the other scripts. It moves to the repository's root.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

SMALL_MODEL=HuggingFaceTB/SmolLM2-135M-Instruct
SANITIZER_PACKAGES=(clang-22 libclang-rt-22-dev llvm-22)  # The last puts names in reports.

# Installs those of the named packages that are missing.
install_packages() {
  if ! command -v apt-get >/dev/null; then
    echo "This is not Debian or Ubuntu, so install the equivalents of these yourself: $*" >&2
    return
  fi
  local package missing=() as_root=()
  for package in "$@"; do
    [[ "$(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null)" == installed ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  echo "Installing ${missing[*]}" >&2
  ((EUID == 0)) || as_root=(sudo)
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}"
}

prepare_build() {
  local packages
  mapfile -t packages < <(grep -v '^#' scripts/packages.txt)
  install_packages "${packages[@]}"
}

# build PRESET TARGET... Warnings are errors where CI is set.
build() {
  local errors=OFF
  prepare_build
  [[ -z "${CI:-}" ]] || errors=ON
  cmake --preset "$1" -DLOCKSTEP_WERROR=$errors --log-level=NOTICE >/dev/null
  cmake --build --preset "$1" --parallel "$(nproc)" --target "${@:2}"
}

prepare_python() {
  install_packages python3 python3-venv
  [[ -x .venv/bin/pip ]] || python3 -m venv .venv
}

# Makes .venv hold what a requirements file lists.
install_python() {
  prepare_python
  .venv/bin/pip install --quiet --disable-pip-version-check --requirement "$1"
}

prepare_tests() {
  install_packages curl iproute2 json-schema-test-suite util-linux
  install_python tests/requirements.txt
  local suite=/usr/share/json-schema-test-suite/tests
  [[ ! -d $suite ]] || export LOCKSTEP_SCHEMA_SUITE=${LOCKSTEP_SCHEMA_SUITE:-$suite}
}

# download_small_model BUILD_FOLDER. Outside CI, a failure only skips the tests that need it.
download_small_model() {
  export LOCKSTEP_SMALL_MODEL=${LOCKSTEP_SMALL_MODEL:-}
  [[ -n "$LOCKSTEP_SMALL_MODEL" ]] ||
    LOCKSTEP_SMALL_MODEL=$("$1/lockstep" download "$SMALL_MODEL") ||
    [[ -z "${CI:-}" ]]
}

prepare_lint() {
  # Each release formats and warns a little differently, so the release is fixed.
  install_packages clang-format-22 clang-tidy-22 git
  install_python scripts/lint-requirements.txt
}
