# shellcheck shell=bash
# Runs libfabric's own efa provider over the stand-in for its device that is in tests/efa.

# on_efa NAME VERSION [VARIABLE=VALUE...] PROGRAM...: counts a program, run on a network of its own.
# VERSION is conda-forge's libfabric, or "system".
on_efa() {
  local name=$1 version=$2 network prefix
  shift 2
  network=$(mktemp --directory --tmpdir="$scratch")
  local settings=("LD_PRELOAD=$build_dir/tests/efa/libefa_stand_in.so" "EFA_STAND_IN_DIRECTORY=$network"
    "SYSFS_PATH=$network" COFAB_PROVIDER=efa "COFAB_SECRET=$SRANDOM$SRANDOM" ASAN_OPTIONS=verify_asan_link_order=0)
  if [[ $version == system ]]; then
    settings+=(FI_EFA_ENABLE_SHM_TRANSFER=0)
  else
    prefix=$(conda_package libfabric "$version") ||
      fail "libfabric $version comes from conda-forge, which needs a working micromamba"
    settings+=("LD_LIBRARY_PATH=$prefix/lib")
  fi
  say "$name on efa, with libfabric $version"
  counted "$name on efa, with libfabric $version" env "${settings[@]}" "$@"
  rm -rf "$network"
}

efa_without_rails() {
  local version
  for version in system 2.1; do
    on_efa "the mesh example" "$version" "$build_dir/examples/mesh"
    on_efa efa_tests "$version" "$build_dir/tests/efa/efa_tests"
  done
  on_efa "efa_tests without the device's RDMA" 2.6 EFA_STAND_IN_RDMA=0 "$build_dir/tests/efa/efa_tests"
  on_efa "the suite" system "$build_dir/tests/cofab_tests"
  counted cxi_tests "$build_dir/tests/efa/cxi_tests"
}

efa_with_rails() {
  on_efa "the mesh example" 2.6 "$build_dir/examples/mesh"
  on_efa admission 2.6 "$build_dir/tests/host_tests" '--test-case=on an RDMA device*'
  on_efa efa_tests 2.6 COFAB_TEST_EFA_RAILS=1 "$build_dir/tests/efa/efa_tests"
  on_efa "the suite" 2.6 COFAB_TEST_EFA_RAILS=1 "$build_dir/tests/cofab_tests"
}

dev_efa() {
  (($# == 0)) || misuse "efa takes no arguments"
  need_packages "${build_packages[@]}" "${test_packages[@]}"
  # The suite finds the last three by path.
  build tests/efa/{libefa_stand_in.so,efa_tests,cxi_tests} tests/{cofab,host}_tests examples/mesh \
    examples/{echo,remote_write} tests/docs/readme
  make_scratch
  # Much of the suite is waiting, so the two halves run side by side.
  mkdir "$scratch/older"
  scratch=$scratch/older efa_without_rails &>"$scratch/older/log" &
  efa_with_rails
  wait $! || fail "$(<"$scratch/older/log")"
  cat "$scratch/older/log"
  cat "$scratch/older/results" >>"$scratch/results"
  report_counted
}
