# shellcheck shell=bash
# Formatting and static checks.

# Sorts the given files, or else all of the project's, into cpp_files, cpp_units, shell_files and python_files.
classify_files() {
  local files file first_line
  if (($#)); then
    for file in "$@"; do [[ -f $file ]] || fail "there is no file '$file'"; done
    mapfile -d '' files < <(realpath --zero --relative-to "$root" -- "$@")
  else
    need_packages git
    mapfile -d '' files < <(git -C "$root" ls-files -z --cached --others --exclude-standard)
    ((${#files[@]})) || fail "git lists no files in $root; name the files to check"
  fi

  cd "$root" || exit
  cpp_files=() cpp_units=() shell_files=() python_files=()
  for file in "${files[@]}"; do
    [[ -f $file ]] || continue
    case $file in
      *.cpp) cpp_files+=("$file") cpp_units+=("$file") ;;
      *.hpp) cpp_files+=("$file") ;;
      *.py | *.pyi) python_files+=("$file") ;;
      tools/dev/*.sh) shell_files+=(dev) ;; # They share variables, so they are checked as its parts.
      *.sh) shell_files+=("$file") ;;
      *)
        read -r first_line <"$file" || true
        if [[ $first_line == '#!'*sh ]]; then shell_files+=("$file"); fi
        ;;
    esac
  done
}

# Sets `ruff` to its command, or says that there is none.
find_ruff() {
  local prefix
  if prefix=$(conda_package ruff 0.16); then
    ruff=$prefix/bin/ruff
  elif ! ruff=$(command -v ruff); then
    say "skipped ruff: it is not on PATH, and micromamba is not there to install it"
    return 1
  fi
}

# Prints the groups in which the build compiles any of cpp_units, largest first, and then the units that are in none.
grouped_units() {
  local group members wanted grouped=
  wanted=$(printf '%s\n' "${cpp_units[@]}")
  while read -r _ group; do
    members=$(sed -E 's/^#include<(.*)>$/\1/' "$group" | xargs -d '\n' realpath -m --relative-to "$root")
    if grep -qxF -- "$wanted" <<<"$members"; then printf '%s\0' "$group"; fi
    grouped+=$members$'\n'
  done < <(find "$build_dir" -name '*-unity*.cpp' -printf '%s %p\n' | sort --numeric-sort --reverse)
  grep -vxF -- "$grouped" <<<"$wanted" | tr '\n' '\0' || true
}

check_cpp_units() {
  need_packages clang-tidy-19 libclang-rt-19-dev libgrpc++-dev "${build_packages[@]}" "${optional_packages[@]}"
  use_build lint
  configure_python
  local on_capnp=benchmarks/capnp_peer.cpp
  if [[ " ${cpp_units[*]} " == *" $on_capnp "* ]] && ! configure_capnp; then
    say "skipped $on_capnp: micromamba is not there to install Cap'n Proto"
    mapfile -t cpp_units < <(printf '%s\n' "${cpp_units[@]}" | grep -vxF "$on_capnp")
    ((${#cpp_units[@]})) || return 0
  fi
  local generated
  mapfile -t generated < <(targets_made_by CUSTOM_COMMAND '[^:]*\.(h|hpp)')
  if ((${#generated[@]})); then build "${generated[@]}"; fi

  local on_boost=examples/http_gateway.cpp
  grouped_units | { grep --null-data -vxF "$on_boost" || true; } >"$scratch/units"
  tidy_units

  [[ " ${cpp_units[*]} " == *" $on_boost "* ]] || return 0
  use_build lint-boost
  configure
  cpp_units=("$on_boost")
  grouped_units >"$scratch/units"
  tidy_units
}

tidy_units() {
  counted "clang-tidy on $build_name" xargs --null --no-run-if-empty --arg-file "$scratch/units" --max-args 1 --max-procs "$jobs" \
    clang-tidy-19 --quiet -p "$build_dir" --config-file "$root/.clang-tidy" \
    --extra-arg={-Wno-unknown-warning-option,-fno-caret-diagnostics}
}

dev_lint() {
  classify_files "$@"
  ((${#cpp_files[@]} + ${#shell_files[@]} + ${#python_files[@]})) || fail "none of these is C++, shell or Python"
  make_scratch
  if ((${#cpp_files[@]})); then
    need_packages clang-format-19 python3
    counted clang-format clang-format-19 --dry-run --Werror "${cpp_files[@]}"
    counted layers python3 tools/dev/layers.py "$root"
  fi
  if ((${#shell_files[@]})); then
    need_packages shellcheck
    mapfile -d '' shell_files < <(printf '%s\0' "${shell_files[@]}" | sort --zero-terminated --unique)
    counted shellcheck shellcheck --external-sources --check-sourced "${shell_files[@]}"
  fi
  if ((${#python_files[@]})); then
    need_packages mypy python3-numpy
    local typed
    mapfile -t typed < <(printf '%s\n' "${python_files[@]}" | grep -v '^python/tests/')
    if ((${#typed[@]})); then counted mypy mypy --strict --cache-dir build/mypy "${typed[@]}"; fi
    if find_ruff; then
      counted "ruff check" "$ruff" check --quiet --no-cache "${python_files[@]}"
      counted "ruff format" "$ruff" format --quiet --no-cache --diff "${python_files[@]}"
    fi
  fi
  if ((${#cpp_units[@]})); then check_cpp_units; fi
  report_counted
}

dev_format() {
  classify_files "$@"
  if ((${#cpp_files[@]})); then
    need_packages clang-format-19
    clang-format-19 -i "${cpp_files[@]}"
  fi
  if ((${#python_files[@]})) && find_ruff; then "$ruff" format --quiet --no-cache "${python_files[@]}"; fi
}
