# shellcheck shell=bash
# The commands that run tests. Each ends with one line that adds up the results.

dev_test() {
  need_packages "${build_packages[@]}" "${test_packages[@]}"
  build all meson-test-prereq
  local log=$build_dir/meson-logs/testlog.json status=0
  rm -f "$log"
  meson test -C "$build_dir" --no-rebuild --print-errorlogs "$@" || status=$?
  [[ -e $log ]] || fail "no test ran"
  tally sum "$log" && return "$status"
}

need_guest() {
  if [[ $1 == siw ]]; then
    need_packages "${guest_packages[@]}" "${siw_packages[@]}"
  else
    need_packages "${guest_packages[@]}"
  fi
  # The guest's kernel is downloaded by apt, which must have heard of it.
  if ! compgen -G "$cache/guest/$1-*" >/dev/null && { ((EUID == 0)) || ! apt-cache show linux-image-amd64 &>/dev/null; }
  then
    refresh_package_lists
  fi
}

# The suite finds its helper programs by path, so they are built with it.
build_suite() {
  need_packages "${build_packages[@]}" "${test_packages[@]}"
  configure
  local programs
  mapfile -t programs < <(programs_matching '(tests|examples|tools)/.*')
  build tests/cofab_tests examples/mesh "${programs[@]}"
}

# suite_in_guest DRIVER [VARIABLE=VALUE...]
suite_in_guest() {
  local driver=$1
  shift
  local guest=(env --chdir "$build_dir" "$root/tools/guest/run" "$driver" env "$@")
  local only=()
  # Other than on plain Soft-RoCE, CI spares the emulator the tests that do not move memory.
  [[ $driver$# == rxe0 || -z ${BRIEF_GUEST_SUITES-} ]] ||
    only=('--source-file=*/rma_test.cpp,*/rails_test.cpp,*/safety_test.cpp,*/messages_test.cpp')
  counted "the suite on $driver" "${guest[@]}" tests/cofab_tests "${only[@]}"
  if [[ $driver == rxe && $# == 0 ]]; then
    # Preloaded, the stand-in gives Soft-RoCE dmabufs.
    counted "gpu_tests on $driver" "${guest[@]}" "LD_PRELOAD=$build_dir/tests/gpu/libcuda.so.1" tests/gpu/gpu_tests
    counted "host_tests on $driver" "${guest[@]}" tests/host_tests
    counted "cofab check on $driver" "${guest[@]}" --unset=COFAB_SECRET tools/cofab check --local
    counted "rpc_tests on $driver" "${guest[@]}" tests/rpc/rpc_tests
    counted "service_tests on $driver" "${guest[@]}" tests/rpc/service_tests
    counted "mesh_tests on $driver" "${guest[@]}" tests/mesh/mesh_tests '--source-file-exclude=*programs.cpp,*mismatch.cpp'
    # shellcheck disable=SC2016  # These are known only inside the guest.
    counted "a launched mesh on $driver" "${guest[@]}" --unset=COFAB_SECRET WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 \
      MASTER_PORT=29500 sh -c 'RANK=1 examples/mesh --host "$COFAB_TEST_HOST" &
        RANK=0 examples/mesh --host "$COFAB_TEST_HOST" && wait $!'
  fi
  # shellcheck disable=SC2016  # The address is known only inside the guest.
  counted "the mesh example on $driver" "${guest[@]}" sh -c 'unset COFAB_SECRET; exec examples/mesh --host "$COFAB_TEST_HOST"'
}

dev_verbs() {
  local driver=rxe
  if [[ ${1-} == rxe || ${1-} == siw ]]; then
    driver=$1
    shift
  fi
  (($# == 0)) || [[ $1 == -- && $# -gt 1 ]] || misuse "verbs takes rxe or siw, then optionally -- and a command"
  need_guest "$driver"
  if (($#)); then exec "$root/tools/guest/run" "$driver" "${@:2}"; fi

  build_suite
  suite_in_guest "$driver"
  report_counted
}

# suites_with VARIABLE=VALUE...
suites_with() {
  local program
  for program in cofab_tests host_tests rpc/rpc_tests rpc/service_tests; do
    counted "$program with $1" env "$@" "$build_dir/tests/$program"
  done
  # The stand-in for the driver goes before any libfabric that need_libfabric chose.
  counted "gpu_tests with $1" env "$@" "LD_LIBRARY_PATH=$build_dir/tests/gpu${library_path:+:${library_path#*=}}" \
    "$build_dir/tests/gpu/gpu_tests"
  counted "mesh_tests with $1" env "$@" "$build_dir/tests/mesh/mesh_tests" '--source-file-exclude=*programs.cpp,*mismatch.cpp'
}

dev_connectionless() {
  (($# == 0)) || misuse "connectionless takes no arguments"
  need_guest rxe
  build_suite
  suites_with COFAB_PROVIDER=shm
  suites_with COFAB_ENDPOINTS=connectionless COFAB_EVENT_LOOP=epoll
  # Soft-RoCE's completion queues are too small for rxm's default of 1,024 peers, and its default buffers take the
  # emulator seconds to register for each rail.
  # With a secret it would have no rails.
  COFAB_TRUST_NETWORK=1 suite_in_guest rxe 'COFAB_PROVIDER=verbs;ofi_rxm' FI_UNIVERSE_SIZE=16 FI_OFI_RXM_MSG_RX_SIZE=128
  report_counted
}

dev_threads() {
  (($# == 0)) || misuse "threads takes no arguments"
  use_build threads
  build tests/thread_tests
  # Under the sanitizer, opening ofi_rxm's endpoints can take longer than the default.
  local -x COFAB_CONNECT_TIMEOUT=60s
  local form
  for form in COFAB_PROVIDER=tcp COFAB_PROVIDER=shm COFAB_ENDPOINTS=connectionless; do
    # Without address randomisation, which on some kernels puts memory where the sanitizer cannot follow it.
    counted "the thread tests with $form" env "$form" setarch --addr-no-randomize "$build_dir/tests/thread_tests"
  done
  report_counted
}

# Sets `library_path` to the variable that makes a program load this version.
need_libfabric() {
  local prefix
  prefix=$(conda_package libfabric "$1") || fail "libfabric $1 comes from conda-forge, which needs a working micromamba"
  library_path=LD_LIBRARY_PATH=$prefix/lib
  [[ $(env "$library_path" "$build_dir/tools/cofab" doctor --json) == *"\"$1\""* ]] ||
    fail "cofab does not load the libfabric in $prefix"
}

dev_libfabric2() {
  (($# == 0)) || misuse "libfabric2 takes no arguments"
  local version library_path
  need_guest rxe
  build_suite
  for version in 1.22 2.6; do
    need_libfabric "$version"
    counted "the suite on libfabric $version" env "$library_path" COFAB_PROVIDER=tcp "$build_dir/tests/cofab_tests"
    counted "host_tests on libfabric $version" env "$library_path" "$build_dir/tests/host_tests"
  done
  suites_with COFAB_ENDPOINTS=connectionless "$library_path"
  suite_in_guest rxe "$library_path" COFAB_NATIVE_ATOMICS=1
  counted "the NIC's atomics on libfabric $version" "$root/tools/guest/run" rxe env "$library_path" \
    "$build_dir/tests/host_tests" '--test-case=a NIC whose atomics*'
  report_counted
}

dev_fuzz() {
  local seconds=${1:-60} programs program name
  [[ $# -le 1 && $seconds =~ ^[1-9][0-9]*$ ]] || misuse "fuzz takes a number of seconds"
  use_build fuzz
  build fuzzers
  mapfile -t programs < <(programs_matching 'tests/fuzz_[^/]*')
  ((${#programs[@]})) || fail "there are no fuzz targets"

  make_scratch
  for program in "${programs[@]}"; do
    name=${program##*/}
    mkdir "$scratch/$name"
    say "$name, for $seconds s"
    counted "$name" "$build_dir/$program" -seed=1 -max_total_time="$seconds" -timeout=10 \
      -verbosity=0 -print_funcs=0 -print_final_stats=1 -artifact_prefix="$build_dir/$name-" "$scratch/$name"
  done
  report_counted
}
