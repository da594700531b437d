# shellcheck shell=bash
# Chooses the Asio and the event loop. The functions add to the caller's `options`, which are Meson's.

# Succeeds if the Asio that Meson would find by itself is safe on io_uring.
system_asio_is_recent() {
  if pkg-config --exists asio; then
    pkg-config --atleast-version=1.28.1 asio
  else
    printf '#include <asio/version.hpp>\nstatic_assert(ASIO_VERSION >= 102801);\n' |
      "${CXX:-g++}" -x c++ -fsyntax-only - 2>/dev/null
  fi
}

fetch_asio_wrap() {
  local unpacked failed=$root/build/asio-download-failed
  unpacked=$root/subprojects/$(sed -n 's/^directory = //p' "$root/subprojects/asio.wrap")
  if [[ ! -e $unpacked/meson.build && ! -e $failed ]]; then
    # Meson retries for half a minute, so a failure is remembered.
    meson subprojects download --sourcedir "$root" asio >&2 || true
    [[ -e $unpacked/meson.build ]] || touch "$failed"
  fi
  [[ -e $unpacked/meson.build ]]
}

use_recent_asio() {
  local prefix
  if system_asio_is_recent; then
    return
  elif prefix=$(conda_package asio 1.36); then
    options+=("-Dpkg_config_path=$prefix/share/pkgconfig${PKG_CONFIG_PATH:+,${PKG_CONFIG_PATH//:/,}}")
  elif fetch_asio_wrap; then
    options+=(--force-fallback-for=asio)
  else
    need_packages libasio-dev
    system_asio_is_recent
  fi
}

io_uring_is_allowed() {
  python3 - <<'PYTHON'
import ctypes, sys
io_uring_setup = 425  # on every architecture
sys.exit(ctypes.CDLL(None).syscall(io_uring_setup, 1, ctypes.create_string_buffer(120)) < 0)
PYTHON
}

# choose_event_loop required|preferred
choose_event_loop() {
  local obstacle=
  if ! use_recent_asio; then
    obstacle="the system's Asio is too old for io_uring and a newer one could not be downloaded"
    obstacle+=" (remove build/asio-download-failed to try again)"
  elif ! io_uring_is_allowed; then
    obstacle="this machine denies io_uring, as Docker does by default"
  fi

  if [[ -z $obstacle ]]; then
    options+=(-Dio_uring=enabled)
  elif [[ $1 == required ]]; then
    fail "the $build_name build must run on io_uring, but $obstacle"
  else
    say "using epoll: $obstacle"
    options+=(-Dio_uring=disabled)
  fi
}
