# shellcheck shell=bash
# The commands that build cofab as other projects would: on another Asio, and with other compilers.

dev_boost() {
  (($# == 0)) || misuse "boost takes no arguments"
  use_build boost
  need_packages curl "${test_packages[@]}"
  build tests/cofab_tests tests/docs/readme examples/{echo,remote_write,http_gateway}
  counted "the suite on Boost.Asio" "$build_dir/tests/cofab_tests"
  counted "the Beast example" "$root/tests/packaging/gateway" "$build_dir/examples/http_gateway"
  report_counted
}

# The compilers have a C library of their own, so what cofab needs comes from conda-forge too, at its newest. g++ takes the
# standalone Asio, and clang takes Boost's, which there is often the newer.
dev_compilers() {
  (($# == 0)) || misuse "compilers takes no arguments"
  # These use most of the API's templates. file_server would not build: conda-forge's liburing declares open_how again.
  local prefix compiler examples=(examples/{mesh,services/rpc_echo,services/page_store})
  prefix=$(conda_environment compilers gxx clangxx cli11 fmt libsodium liburing nlohmann_json rdma-core) ||
    fail "the compilers come from conda-forge, which needs a working micromamba"
  local -x PKG_CONFIG_LIBDIR=$prefix/lib/pkgconfig:$prefix/share/pkgconfig LDFLAGS=-Wl,-rpath,$prefix/lib CXX
  local -x BOOST_ROOT
  # Each Asio is kept apart, since the compilers search their own prefix first.
  BOOST_ROOT=$(conda_environment newest-boost libboost-headers)
  PKG_CONFIG_LIBDIR+=:$(conda_environment newest-asio asio)/share/pkgconfig
  PKG_CONFIG_LIBDIR+=:$(conda_package libfabric 1.22)/lib/pkgconfig # The last to come with its headers.
  for compiler in g++ clang++; do
    CXX=$prefix/bin/$compiler
    use_build "newest-$compiler"
    configure
    counted "$("$CXX" --version | head -n 1)" ninja -C "$build_dir" -j "$jobs" "${examples[@]}"
    counted "rpc_echo from $compiler" env COFAB_PROVIDER=tcp timeout 60 "$build_dir/examples/services/rpc_echo"
  done
  report_counted
}
