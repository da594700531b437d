# shellcheck shell=bash
# Chooses the Asio. The functions add to the caller's `options`, which are Meson's.

# Succeeds if the Asio that Meson would find by itself can give programs its files.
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
    system_asio_is_recent || say "using the system's Asio, which is too old for asio::stream_file: a newer one could not" \
      "be downloaded (remove build/asio-download-failed to try again)"
  fi
}
