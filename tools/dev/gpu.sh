# shellcheck shell=bash
# Packs the GPU tests and benchmark for a host that has a GPU and nothing else.

# Prints the libraries that these files need, less those that every host has.
libraries_of() {
  ldd "$@" | sed -nE 's#^\s+\S+ => (/\S+) .*#\1#p' | xargs realpath --no-symlinks | sort -u |
    grep -vE '/(lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+|cuda|nvidia-ml)\.so|ld-linux)'
}

# The extension is built for another interpreter in the same directory, so that the library is not compiled again.
bundle_python() {
  local prefix package
  prefix=$(conda_environment python-3.12 python=3.12 numpy pytest pytest-timeout) ||
    fail "Python 3.12 comes from conda-forge, which needs a working micromamba"
  configure_python "$prefix/bin/python"
  build python-extension
  mkdir -p "$1/site/cofab"
  cp "$root"/python/cofab/*.py "$build_dir"/python/_native.cpython-312-*.so "$1/site/cofab"
  for package in pytest _pytest pluggy iniconfig packaging pygments py.py pytest_timeout.py; do
    cp -r "$prefix/lib/python3.12/site-packages/$package" "$1/site"
  done
  find "$1/site" -name __pycache__ -prune -exec rm -r {} +
}

# Its programs find their libraries by relative paths.
bundle_ucx() {
  local prefix
  prefix=$(conda_package ucx 1.22) || return 0
  mkdir -p "$1"/ucx/{bin,lib/ucx}
  cp "$prefix/bin/ucx_perftest" "$1/ucx/bin"
  cp -P "$prefix"/lib/ucx/*cuda*.so* "$1/ucx/lib/ucx" || say "this UCX has no CUDA modules, so it will not be measured"
  libraries_of "$prefix/bin/ucx_perftest" "$prefix"/lib/ucx/*cuda*.so | xargs cp -Lt "$1/ucx/lib"
}

dev_gpu-bundle() {
  [[ $# == 1 && -n $1 ]] || misuse "gpu-bundle takes one argument, the directory to make"
  local into=$1 libfabric
  [[ ! -e $into || -z $(ls -A -- "$into") ]] || fail "'$into' is not empty"
  mkdir -p -- "$into"/{bin,lib,tests,benchmarks}
  into=$(realpath -- "$into")
  need_packages "${build_packages[@]}" binutils
  build tools/cofab tests/gpu/gpu_tests
  cp "$build_dir"/{tools/cofab,tests/gpu/gpu_tests} "$into/bin"
  bundle_python "$into"
  bundle_ucx "$into"
  libfabric=$(pkg-config --variable=libdir libfabric)/libfabric.so.1
  { echo "$libfabric" && libraries_of "$libfabric" "$into"/bin/* "$into"/site/cofab/*.so; } | xargs cp -Lt "$into/lib"
  strip "$into"/bin/* "$into"/site/cofab/*.so
  cp "$root"/python/tests/{conftest,support,cuda_arrays,test_gpu*}.py "$root/tests/gpu/tools.py" "$into/tests"
  cp "$root"/benchmarks/{gpu,contenders}.py "$into/benchmarks"
  cp "$root/tests/gpu/run-bundle" "$into/run"
  say "made $into, of $(du -sm "$into" | cut -f1) MiB. Copy it to a host with a GPU, and start its 'run'."
}
