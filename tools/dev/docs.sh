# shellcheck shell=bash
# Makes the API reference and checks the manual. It compiles nothing.

dev_docs() {
  ((!$#)) || misuse "docs takes no argument"
  need_packages doxygen python3-sphinx
  local reference=$root/build/docs
  cd "$root" || exit
  make_scratch
  rm -rf "$reference"
  mkdir -p "$reference"
  counted "the C++ reference" env REFERENCE="$reference" XML="$scratch/xml" doxygen docs/reference/Doxyfile
  counted "its classes and enumerators" "$system_python" tools/dev/undescribed.py "$scratch/xml"
  counted "the Python reference" "$system_python" -m sphinx -q -W --keep-going -d "$scratch/trees" docs/reference "$reference"
  counted "the manual" "$system_python" tools/dev/manual.py "$root"
  say "the reference is at $reference/index.html"
  report_counted
}
