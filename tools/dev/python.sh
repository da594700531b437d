# shellcheck shell=bash
# Builds and tests the Python package.

# Debian's modules are for Debian's interpreter, which may not be the first on PATH.
system_python=/usr/bin/python3
python_packages=(python3-dev python3-numpy python3-pytest python3-pytest-timeout python3-uvloop python3-distributed)

# conda_modules NAME VERSION: prints the directory that holds a pure Python package, with what it depends on.
conda_modules() {
  local prefix found
  prefix=$(conda_package "$@") || return 1
  found=("$prefix"/lib/python3.??/site-packages)
  echo "${found[0]}"
}

# find_nanobind INTERPRETER: prints the directory of the nanobind package.
find_nanobind() {
  local modules
  if modules=$(conda_modules nanobind 2.12); then
    echo "$modules/nanobind"
  else
    "$1" -c 'import nanobind; print(nanobind.__path__[0])' 2>/dev/null ||
      fail "nanobind is missing: install micromamba, or nanobind for $1"
  fi
}

# configure_python [INTERPRETER]: adds the extension to the configured build. That compiles nothing again.
configure_python() {
  need_packages "${python_packages[@]}"
  configure
  local wanted nanobind
  nanobind=$(find_nanobind "$system_python")
  wanted=("-Dpython=${1:-$system_python}" "-Dnanobind=$nanobind")
  [[ ! -e $build_dir/python.recipe || $(<"$build_dir/python.recipe") != "${wanted[*]}" ]] || return 0
  { meson configure "${wanted[@]}" "$build_dir" && ninja -C "$build_dir" build.ninja; } &>"$build_dir/setup.log" ||
    fail "Meson could not configure the Python package:"$'\n'"$(tail -n 20 "$build_dir/setup.log")"
  echo "${wanted[*]}" >"$build_dir/python.recipe"
}

# Sets `site` to a directory that holds the package as if it were installed, made of links to the sources.
build_python() {
  configure_python
  build python-extension "$@"
  site=$build_dir/python/site
  mkdir -p "$site/cofab" "$site/cofab-0.dist-info"
  find "$site" -xtype l -delete
  ln -sf "$root"/python/cofab/*.py* "$root/python/cofab/py.typed" "$build_dir"/python/_native.*.so "$site/cofab"
  printf 'Metadata-Version: 2.1\nName: cofab\nVersion: 0\n' >"$site/cofab-0.dist-info/METADATA"
  sed -n '/^\[project.entry-points/,/^$/{s/project.entry-points.//; s/"//g; p}' "$root/pyproject.toml" \
    >"$site/cofab-0.dist-info/entry_points.txt"
}

# conda_python NAME VERSION [PACKAGE...]: prints an interpreter that has that package of conda-forge, and can load the extension that
# was built for the system's.
conda_python() {
  local prefix version
  version=$("$system_python" -c 'import sysconfig; print(sysconfig.get_python_version())')
  prefix=$(conda_environment "$1-$2-python-$version" "python=$version" "$1=$2" "${@:3}" numpy pytest pytest-timeout) ||
    return 1
  echo "$prefix/bin/python"
}

# Ray decides how new PyTorch can be.
python_with_torch() { conda_python ray-core 2.54 pytorch-cpu transformers=5; }

python_in_guest() {
  need_guest rxe
  "$system_python" -m compileall -q "$site" "$root/python/tests" # The guest would take long over that.
  counted "the Python tests on rxe" env --chdir "$build_dir" "$root/tools/guest/run" rxe \
    "$system_python" "${pytest[@]}" --assert=plain --timeout=300 -m rdma "$root"/python/tests/test_{messages,memory,native_thread,rpc,sync,tensors}.py
}

python_on_this_host() {
  # Dask listens on wildcards and looks for a route, so it gets a network of its own.
  local run=("$root/python/tests/own-network" env --chdir "$root" --unset COFAB_PROVIDER) newer
  counted "the Python tests on tcp" "${run[@]}" COFAB_PROVIDER=tcp "$system_python" "${pytest[@]}" "$@"
  counted "the Python tests on the ring" "${run[@]}" "$system_python" "${pytest[@]}" -m 'not once' "$@"
  ((!$#)) || return 0
  if ! have micromamba; then
    say "skipped the current Dask, PyTorch and Ray: they come from conda-forge, which needs micromamba"
    return
  fi
  newer=$(conda_python distributed 2026.8) || fail "could not install the current Dask"
  counted "the current Dask" "${run[@]}" COFAB_PROVIDER=tcp "$newer" "${pytest[@]}" python/tests/test_dask.py
  newer=$(python_with_torch) || fail "could not install PyTorch and Ray"
  counted "PyTorch on tcp" "${run[@]}" COFAB_PROVIDER=tcp "$newer" "${pytest[@]}" python/tests/test_torch.py
  counted "PyTorch and Ray on the ring" "${run[@]}" "$newer" "${pytest[@]}" python/tests/test_{torch,ray,inference}.py
}

dev_python() {
  [[ $build_name == release || $build_name == checked ]] || misuse "python takes the release or the checked build"
  need_packages "${build_packages[@]}" "${test_packages[@]}"
  build_python examples/{echo,services/page_store} python/cpp_peer tests/gpu/libcuda.so.1
  local pytest=(-m pytest -p pytest_timeout -p no:cacheprovider --quiet --tb=short)
  local -x PYTHONPATH=$site PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 COFAB_TEST_BUILD=$build_dir
  if [[ $* == rxe ]]; then python_in_guest; else python_on_this_host "$@"; fi
  report_counted
}
