# shellcheck shell=bash
# Gets packages from Debian and conda-forge, each only if it is missing.

as_root() {
  if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

# Prints those of the given packages that are not installed, under their own name or as provided by another.
missing_packages() {
  local installed package
  installed=$(dpkg-query --show --showformat '${db:Status-Status} ${Package} ${Provides}\n' |
    sed -n 's/^installed //p' | tr -s ' ,' '\n')
  for package in "$@"; do
    grep -qxF -- "$package" <<<"$installed" || echo "$package"
  done
}

# apt waits for only one of its locks, and commands may run side by side.
apt_get() {
  mkdir -p "$cache"
  as_root flock "$cache/apt.lock" env DEBIAN_FRONTEND=noninteractive \
    apt-get -qq -o DPkg::Lock::Timeout=300 -o Dpkg::Use-Pty=0 "$@"
}

refresh_package_lists() {
  [[ -z ${lists_refreshed-} ]] || return 0
  lists_refreshed=1
  apt_get update >&2 || say "could not refresh apt's package lists; trying with the old ones"
}

need_packages() {
  # Elsewhere the user installs the equivalents, and Meson names any that it cannot find.
  have dpkg-query || return 0
  local missing
  mapfile -t missing < <(missing_packages "$@" | sort -u)
  ((${#missing[@]})) || return 0

  local remedy="as root, run: apt-get install ${missing[*]}"
  ((EUID == 0)) || have sudo || fail "packages are missing and there is no sudo; $remedy"
  say "installing ${missing[*]}"
  refresh_package_lists
  apt_get install --no-install-recommends "${missing[@]}" >/dev/null || fail "could not install the packages; $remedy"
}

# conda_package NAME VERSION: prints the prefix that holds it; fails if it is not there and cannot be had.
conda_package() { conda_environment "$1-$2" "$1=$2"; }

# conda_environment NAME PACKAGE...: the same for several packages.
conda_environment() {
  local prefix=$cache/conda/$1
  if [[ ! -e $prefix/.complete ]]; then
    have micromamba || return 1
    mkdir -p "$cache/conda"
    (
      flock 9
      [[ ! -e $prefix/.complete ]] || exit 0
      say "installing ${*:2} from conda-forge in $prefix"
      rm -rf "$prefix"
      micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "${@:2}" >&2 &&
        touch "$prefix/.complete"
    ) 9>"$prefix.lock" || return 1
  fi
  echo "$prefix"
}
