# shellcheck shell=bash
# Configures, builds and installs the build named `build_name`.

use_build() {
  build_name=$1
  build_dir=$root/build/$1
  export CCACHE_BASEDIR=$root # Lets a copy of the tree use what this one compiled.
}

# Adds the build's Meson options to the caller's `options`, and may set its `compiler`.
describe_build() {
  local sanitizers=('-Db_sanitize=address,undefined' -Db_lundef=false)
  case $build_name in
    release | lint)
      use_recent_asio
      ;;
    checked)
      options+=(-Dbuildtype=plain -Dcpp_args=-O1 -Dwerror=true)
      use_recent_asio
      ;;
    sanitized)
      need_packages libasio-dev
      options+=(-Dbuildtype=plain '-Dcpp_args=-fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS' -Dwerror=true
        "${sanitizers[@]}" -Dpkg_config_path=)
      ;;
    threads)
      # ThreadSanitizer cannot follow the fences in Asio's reference counts, and g++ warns of each.
      options+=(-Dbuildtype=plain '-Dcpp_args=-g1 -Wno-tsan' -Db_sanitize=thread -Db_lundef=false)
      use_recent_asio
      ;;
    boost | lint-boost)
      need_packages libboost1.81-dev
      options+=(-Dbuildtype=plain -Dwerror=true -Dasio=boost)
      ;;
    newest-*)
      options+=(-Dbuildtype=plain -Dpmix=disabled)
      [[ $build_name != newest-clang++ ]] || options+=(-Dasio=boost)
      ;;
    fuzz)
      need_packages clang-19 libclang-rt-19-dev libasio-dev
      compiler=clang++-19
      options+=(-Dbuildtype=plain '-Dcpp_args=-O1 -g1 -fno-sanitize-recover=all' -Dfuzz=true
        "${sanitizers[@]}")
      ;;
  esac
}

# Sets the build directory up, and again from nothing when its options or the optional packages have changed.
configure() {
  [[ ${configured-} != "$build_dir" ]] || return 0
  need_packages "${build_packages[@]}"
  mkdir -p "$build_dir"

  # The installed files find each other by relative paths, so `install` can put them under any prefix.
  local options=(--prefix=/ --libdir=lib --wrap-mode=nodownload) compiler=${CXX:-g++} recipe
  describe_build
  # Asio's headers take most of the time, so files are compiled together, and more at once where none is optimised.
  if [[ $build_name =~ ^(sanitized|threads|boost)$ ]]; then options+=(-Dunity_size=64); else options+=(-Dunity_size=16); fi
  options+=(-Dunity=on)
  if have ccache; then compiler="ccache $compiler"; fi
  recipe="PKG_CONFIG_PATH=${PKG_CONFIG_PATH-} $compiler ${options[*]}"
  if have dpkg-query; then recipe+=" without $(missing_packages "${optional_packages[@]}" | xargs)"; fi

  if [[ ! -e $build_dir/recipe || $(<"$build_dir/recipe") != "$recipe" ]]; then
    rm -rf "$build_dir"
    mkdir "$build_dir"
    CXX=$compiler meson setup "${options[@]}" "$build_dir" "$root" &>"$build_dir/setup.log" ||
      fail "Meson could not configure the build:"$'\n'"$(tail -n 20 "$build_dir/setup.log")"
    say "configured build/$build_name:$(sed -nE 's/^ +Asio *:( .*)/ Asio\1/p' "$build_dir/setup.log")"
    echo "$recipe" >"$build_dir/recipe"
  fi
  # The list of targets must be current before anything reads it.
  ninja -C "$build_dir" build.ninja &>"$build_dir/setup.log" || fail "$(tail -n 20 "$build_dir/setup.log")"
  configured=$build_dir
}

# Adds the benchmark against Cap'n Proto to the configured build. It takes conda-forge's, as Debian's 0.9 is years
# older.
configure_capnp() {
  configure
  local prefix
  prefix=$(conda_package capnproto 1.5) || return 1
  [[ -z $(programs_matching benchmarks/capnp_peer) ]] || return 0
  { meson configure "-Dcapnp=$prefix" "$build_dir" && ninja -C "$build_dir" build.ninja; } &>"$build_dir/setup.log" ||
    fail "Meson could not configure the benchmarks:"$'\n'"$(tail -n 20 "$build_dir/setup.log")"
}

build() {
  configure
  ninja -C "$build_dir" -j "$jobs" "$@" >&2
}

# targets_made_by RULE PATTERN: the targets that a Ninja rule makes and whose whole path matches.
targets_made_by() {
  ninja -C "$build_dir" -t targets all | sed -nE "s#^($2): $1(_RSP|_DEP)?\$#\\1#p"
}

programs_matching() { targets_made_by cpp_LINKER "$1"; }

dev_install() {
  [[ $# == 1 && -n $1 ]] || misuse "install takes one argument, the prefix"
  local prefix targets
  prefix=$(realpath --canonicalize-missing -- "$1")
  need_packages "${build_packages[@]}" libpmix-dev # Or the package would depend on whether the tests had been run.
  configure
  pkg-config --exists pmix || say "PMIx's headers are missing, so this package cannot start a mesh under Open MPI's mpirun"
  mapfile -t targets < <(programs_matching 'tools/cofab|runtime/.*')
  build runtime/libcofab.a "${targets[@]}"

  local install=(meson install -C "$build_dir" --no-rebuild --quiet --destdir "$prefix")
  if mkdir -p "$prefix" 2>/dev/null && [[ -w $prefix ]]; then
    "${install[@]}"
  else
    have sudo || fail "cannot write to $prefix and there is no sudo; choose another prefix"
    sudo "${install[@]}"
  fi
  say "installed in $prefix. To use it:"
  echo "  export PKG_CONFIG_PATH=$(printf %q "$prefix/lib/pkgconfig")" >&2
  echo "  g++ -std=c++20 app.cpp \$(pkg-config --cflags --libs cofab)" >&2
}
