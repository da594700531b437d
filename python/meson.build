# The Python package. Only a wheel installs it, and only `./dev python` builds it otherwise.
assert(not with_boost, 'the Python package is written for standalone Asio')
for_wheel = get_option('wheel')
python = import('python').find_installation(for_wheel ? 'python3' : get_option('python'), pure: false)

nanobind_dir = get_option('nanobind')
if nanobind_dir == ''
  found = run_command(python, '-c', 'import nanobind; print(nanobind.__path__[0])', check: false)
  assert(found.returncode() == 0, 'the Python package needs nanobind 2.4 or newer: install it for ' + python.full_path())
  nanobind_dir = found.stdout().strip()
endif

stable_abi = get_option('portable') ? ['-DPy_LIMITED_API=0x030C0000'] : []

# As flags, since Meson refuses an absolute include directory in the source tree, where a virtual environment may be.
nanobind_headers = declare_dependency(
  compile_args: ['-isystem' + nanobind_dir / 'include', '-isystem' + nanobind_dir / 'ext/robin_map/include'] + stable_abi,
  dependencies: python.dependency(include_type: 'system'),
)
nanobind = static_library(
  'nanobind',
  nanobind_dir / 'src/nb_combined.cpp',
  cpp_args: ['-fno-strict-aliasing', '-DNB_COMPACT_ASSERTIONS', '-w'],
  dependencies: nanobind_headers,
  gnu_symbol_visibility: 'hidden',
  override_options: ['unity=off'],
  build_by_default: false,
)

extension = python.extension_module(
  '_native',
  files(
    'native/caller.cpp',
    'native/engine.cpp',
    'native/event_loop.cpp',
    'native/memory.cpp',
    'native/mesh.cpp',
    'native/module.cpp',
    'native/operation.cpp',
    'native/process.cpp',
    'native/server.cpp',
    'native/session.cpp',
    'native/waiting.cpp',
  ),
  dependencies: [cofab_internal_dep, nanobind_headers, tool_dep],
  link_with: nanobind,
  # Another copy of cofab, of Asio or of the C++ library may be in the same process.
  link_args: '-Wl,--version-script=' + meson.current_source_dir() / 'exports.map',
  link_depends: 'exports.map',
  build_by_default: for_wheel,
  install: for_wheel,
  install_tag: 'python-runtime',
  subdir: 'cofab',
)

if for_wheel
  install_subdir(
    'cofab',
    install_dir: python.get_install_dir(),
    exclude_directories: '__pycache__',
    install_tag: 'python-runtime',
  )
else
  alias_target('python-extension', extension)
  executable('cpp_peer', 'tests/cpp_peer.cpp', cpp_args: '-O0', dependencies: cofab_dep, build_by_default: false)
endif
