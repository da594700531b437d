# shellcheck shell=bash
# Builds and tests the wheel that needs nothing of its host but glibc.

wheel_glibc=2.28

# Sets `wheel_tools` to the prefix of the compiler and the libraries, which are made for an older glibc than Debian's.
need_wheel_tools() {
  [[ $(uname -m) == x86_64 ]] || fail "the wheel is only for x86-64; use 'pip install .' here"
  # The same g++ as the suite is run with.
  wheel_tools=$(conda_environment "wheel-glibc-$wheel_glibc" gxx_linux-64=12 "sysroot_linux-64=$wheel_glibc" python=3.12 \
    meson-python=0.20 nanobind=2.12 auditwheel=6 patchelf wheel asio=1.36 cli11=2 fmt=11 libsodium=1 liburing=2 nlohmann_json=3) ||
    fail "the wheel's compiler comes from conda-forge, which needs a working micromamba"
}

dev_wheel() {
  [[ $# == 1 && -n $1 ]] || misuse "wheel takes one argument, the directory to put it in"
  [[ $build_name == release || $build_name == checked ]] || misuse "wheel takes the release or the checked build"
  need_packages pkgconf libfabric-dev librdmacm-dev libibverbs-dev libpmix-dev linux-libc-dev
  local wheel_tools libfabric directory=$root/build/wheel-$build_name compiler
  need_wheel_tools
  libfabric=$(conda_package libfabric 2.6) || fail "could not install the libfabric to bundle"

  # Debian's headers: libfabric's decide which version of its API is asked for, and the sysroot's kernel has no io_uring.
  mkdir -p "$directory/include"
  ln -sfn /usr/include/{rdma,infiniband,linux,asm-generic,x86_64-linux-gnu/asm} "$directory/include"

  compiler=$wheel_tools/bin/x86_64-conda-linux-gnu-g++
  if have ccache; then compiler="ccache $compiler"; fi
  # glibc names MADV_POPULATE_WRITE only from 2.35, and fmt's shared library would need the host's libstdc++.
  local flags=("-isystem$directory/include" -DMADV_POPULATE_WRITE=23 -DFMT_HEADER_ONLY
    "-ffile-prefix-map=$wheel_tools/=" -ffunction-sections)
  local options=(-Dportable=true -Dpmix=enabled "-Dpkg_config_path=$wheel_tools/lib/pkgconfig,$wheel_tools/share/pkgconfig"
    "-Dcpp_args=${flags[*]@Q}" '-Dcpp_link_args=-static-libstdc++ -Wl,--gc-sections')
  [[ $build_name == release ]] || options+=(-Dbuildtype=plain -Dunity_size=64)
  CXX=$compiler PATH=$wheel_tools/bin:$PATH "$wheel_tools/bin/python" -I "$root/python/wheel/make.py" --build "$directory" \
    --libfabric "$libfabric" --glibc "$wheel_glibc" --jobs "$jobs" -- "$1" "${options[@]}" >&2
}

dev_wheel-test() {
  (($# <= 1)) || misuse "wheel-test takes at most one argument, a wheel"
  [[ $# == 0 || -f $1 ]] || fail "there is no file '$1'"
  local wheel_tools wheels=("$@") oldest newest too_old rdma_core run
  need_packages bubblewrap
  need_guest rxe
  need_wheel_tools
  make_scratch
  if ((!$#)); then
    dev_wheel "$scratch/wheel"
    wheels=("$scratch"/wheel/*.whl)
  fi
  oldest=$(conda_package python 3.12)
  newest=$(conda_environment newest-python python)
  too_old=$(conda_package libfabric 1.15)
  rdma_core=$(conda_package libfabric 2.6)
  run=("$wheel_tools/bin/python" -I "$root/tests/packaging/wheel/run.py" "$(realpath -- "${wheels[0]}")"
    --python "$oldest" "$newest" --old-libfabric "$too_old" --rdma-core "$rdma_core")
  counted "the wheel" env --chdir "$scratch" "${run[@]}"
  counted "the wheel on rxe" env --chdir "$scratch" "$root/tools/guest/run" rxe "${run[@]}" --in-guest
  report_counted
}
