project(
  'cofab',
  'cpp',
  version: '0.3.0',
  meson_version: '>= 1.0',
  default_options: ['cpp_std=c++20', 'buildtype=release', 'warning_level=2', 'default_library=static'],
)

cpp = meson.get_compiler('cpp')

with_boost = get_option('asio') == 'boost'
asio_prefix = with_boost ? 'BOOST_ASIO_' : 'ASIO_'
asio_needed = '>= 1.22'
if with_boost
  asio = dependency('boost', version: '>= 1.81', include_type: 'system')
  asio_number = cpp.get_define('BOOST_ASIO_VERSION', prefix: '#include <boost/asio/version.hpp>', dependencies: asio).to_int()
else
  # The machine's Asio where it will do, since the wrap is a download.
  asio = dependency('asio', version: asio_needed, include_type: 'system', required: false)
  if not asio.found() and cpp.has_header('asio/version.hpp')
    # Debian's libasio-dev has no asio.pc.
    asio_number = cpp.get_define('ASIO_VERSION', prefix: '#include <asio/version.hpp>').to_int()
    asio_version = '@0@.@1@.@2@'.format(asio_number / 100000, asio_number / 100 % 1000, asio_number % 100)
    if asio_version.version_compare(asio_needed)
      asio = declare_dependency(version: asio_version)
    endif
  endif
  if not asio.found()
    asio = dependency('asio', version: asio_needed, include_type: 'system', fallback: ['asio', 'asio_dep'])
  endif
  parts = asio.version().split('.')
  asio_number = parts[0].to_int() * 100000 + parts[1].to_int() * 100 + parts.get(2, '0').to_int()
endif
asio_name = (with_boost ? 'Boost ' : '') + asio.version()

# This gives programs Asio's files, and leaves their sockets on epoll. Before 1.28.1, Asio's use of io_uring is unsafe.
asio_has_files = asio_number >= 102801
asio_defines = asio_has_files ? [f'-D@asio_prefix@HAS_IO_URING'] : []

if cpp.get_id() == 'clang' and asio_number < 102400
  # An old Asio looks for clang's coroutines in a header that is gone.
  asio_defines += ['-DASIO_HAS_CO_AWAIT', '-DASIO_HAS_STD_COROUTINE']
endif

if cpp.get_id() == 'gcc' and get_option('optimization') == '3'
  add_project_arguments('-Wno-stringop-overflow', language: 'cpp') # A false alarm inside fmt::join.
endif

if cpp.get_id() == 'gcc' and get_option('unity') != 'off'
  add_project_arguments('-Wno-subobject-linkage', language: 'cpp') # It takes every file for a header.
endif

if with_boost
  subdir('runtime/boost')
endif

threads = dependency('threads')
dl = dependency('dl')
liburing = dependency('liburing', version: '>= 2.3')
libfabric = dependency('libfabric', version: '>= 1.17')
rdmacm = dependency('librdmacm')
verbs = dependency('libibverbs')
if get_option('portable')
  assert(get_option('wheel'), 'the portable option is for a wheel')
  subdir('python/wheel')
  rdmacm = optional_rdma
  verbs = optional_rdma
endif
fmt = dependency('fmt', version: '>= 9')
sodium = dependency('libsodium')
pmix = dependency('pmix', include_type: 'system', required: get_option('pmix'))

# These two are loaded when they are first needed, so only their headers are used here.
libfabric_headers = libfabric.partial_dependency(compile_args: true, includes: true)
pmix_headers = pmix.partial_dependency(compile_args: true, includes: true)
library_directories = ['-DCOFAB_LIBFABRIC_DIRECTORY="@0@"'.format(libfabric.get_variable('libdir', default_value: ''))]
library_directories += '-DCOFAB_BUNDLED_LIBFABRIC="@0@"'.format(get_option('portable') ? 'libcofab-fabric.so' : '')
if pmix.found()
  library_directories += '-DCOFAB_PMIX_DIRECTORY="@0@"'.format(pmix.get_variable('libdir', default_value: ''))
endif

if get_option('fuzz')
  assert(cpp.get_id() == 'clang', 'the fuzz option needs clang')
  add_project_arguments('-fsanitize=fuzzer-no-link', language: 'cpp')
  add_project_link_arguments('-fsanitize=fuzzer-no-link', language: 'cpp')
endif

subdir('include/cofab/detail')
public_includes = include_directories('include')
private_includes = include_directories('runtime')

subdir('runtime')

headers_dep = declare_dependency(
  include_directories: public_includes,
  compile_args: asio_defines,
  dependencies: [asio, liburing, threads],
)
# A plug-in that links the static library exports none of it.
hide_static_library = '-Wl,--exclude-libs,libcofab.a'
cofab_dep = declare_dependency(link_with: cofab_library, link_args: hide_static_library, dependencies: headers_dep)
shared_cofab_dep = declare_dependency(link_with: shared_cofab_library, dependencies: headers_dep)
prefers_shared = get_option('default_library') != 'static'
meson.override_dependency('cofab', prefers_shared ? shared_cofab_dep : cofab_dep)
meson.override_dependency('cofab-shared', shared_cofab_dep)

# For the project's own programs, which may reach beneath the public API.
cofab_internal_dep = declare_dependency(dependencies: [cofab_dep, fmt], include_directories: private_includes)

subdir('packaging')

if get_option('wheel') or not meson.is_subproject()
  subdir('tools')
endif

if get_option('wheel') or get_option('python') != ''
  subdir('python')
endif

if not meson.is_subproject() and not get_option('wheel')
  subdir('examples')
  subdir('benchmarks')
  subdir('tests')
endif

summary({'Asio': asio_name})
