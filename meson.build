project(
  'cofab',
  'cpp',
  version: '0.1.0',
  meson_version: '>= 1.0',
  default_options: ['cpp_std=c++20', 'buildtype=release', 'warning_level=2', 'default_library=static'],
)

cpp = meson.get_compiler('cpp')

asio = dependency('asio', version: '>= 1.22', include_type: 'system', fallback: ['asio', 'asio_dep'])
asio_is_safe_on_io_uring = asio.version().version_compare('>= 1.28.1')
liburing = dependency(
  'liburing',
  required: get_option('io_uring').require(
    asio_is_safe_on_io_uring,
    error_message: 'io_uring needs Asio 1.28.1 or newer, and this is ' + asio.version(),
  ),
)
backend_flags = liburing.found() ? ['-DASIO_HAS_IO_URING', '-DASIO_DISABLE_EPOLL'] : []

threads = dependency('threads')
libfabric = dependency('libfabric', version: '>= 1.17')
rdmacm = dependency('librdmacm')
fmt = dependency('fmt', version: '>= 9')
sodium = dependency('libsodium')

subdir('include/cofab/detail')
public_includes = include_directories('include')
private_includes = include_directories('runtime')

subdir('runtime')

cofab_dep = declare_dependency(
  link_with: cofab_library,
  include_directories: public_includes,
  compile_args: backend_flags,
  dependencies: [asio, liburing, threads],
)
meson.override_dependency('cofab', cofab_dep)

# For the project's own programs, which may reach beneath the public API.
cofab_internal_dep = declare_dependency(dependencies: [cofab_dep, fmt], include_directories: private_includes)

if not meson.is_subproject()
  subdir('examples')
  subdir('tools')
  subdir('benchmarks')
  subdir('tests')
endif

summary({'Asio': asio.version(), 'event loop': liburing.found() ? 'io_uring' : 'epoll'})
