# The installed package. Its files find each other by relative paths, so the prefix can be moved.
fs = import('fs')
libdir = get_option('libdir')
includedir = get_option('includedir')

install_subdir(
  '../include/cofab',
  install_dir: includedir,
  exclude_files: ['detail/meson.build', 'detail/asio_checks.hpp.in', 'detail/build_config.hpp.in'],
)

# A program must be compiled with the very Asio that the library was, so one that is not the system's comes along.
asio_includedir = asio.get_variable('includedir', default_value: '/usr/include')
bundle_asio = not with_boost and asio_includedir not in ['/usr/include', '/usr/local/include']
bundle_dir = includedir / 'cofab-asio'
if bundle_asio and asio.type_name() == 'internal'
  # Meson lets a project take another subproject's files only as a whole directory.
  install_subdir(asio_includedir, install_dir: bundle_dir, strip_directory: true)
elif bundle_asio
  install_subdir(asio_includedir / 'asio', install_dir: bundle_dir)
  install_data(asio_includedir / 'asio.hpp', install_dir: bundle_dir, install_mode: 'rw-r--r--')
endif

# Asio's headers call liburing. The others matter only to whoever links the static library.
public_modules = asio_has_files ? ['liburing'] : []
static_modules = ['liburing', 'librdmacm', 'libibverbs', 'fmt', 'libsodium']
shared_file = fs.name(shared_cofab_library.full_path())
if prefers_shared
  install_symlink('libcofab.so', pointing_to: shared_file, install_dir: libdir)
endif

libdir_to_prefix = []
foreach level : libdir.split('/')
  libdir_to_prefix += '..'
endforeach

# cofab loads libfabric by itself. A program that calls it too still finds it here, and no other is linked to it.
libfabric_if_used = '-Wl,--push-state,--as-needed,-l:libfabric.so.1,--pop-state'
libfabric_directory = libfabric.get_variable('libdir', default_value: '/usr/lib')
if not libfabric_directory.startswith('/usr/lib')
  libfabric_if_used = f'-L@libfabric_directory@ @libfabric_if_used@'
endif

package = {
  'version': meson.project_version(),
  'libdir': libdir,
  'includedir': includedir,
  'libdir_to_prefix': '/'.join(libdir_to_prefix),
  'shared_file': shared_file,
  'default_target': prefers_shared ? 'shared' : 'static',
  'public_modules': ' '.join(public_modules),
  'static_modules': ' '.join(static_modules),
  'static_flags': f'@hide_static_library@ @libfabric_if_used@',
  'asio_defines': ' '.join(asio_defines),
  'asio_dir': bundle_asio ? bundle_dir : includedir,
  'asio_flags': bundle_asio ? '-isystem${prefix}/' + bundle_dir : '',
}
static_module = {'modules': package['static_modules'], 'libraries': '-l:libcofab.a ' + package['static_flags']}
shared_module = {'modules': package['public_modules'], 'libraries': f'-l:@shared_file@ -Wl,-rpath,${libdir}'}

foreach name, module : {'cofab': prefers_shared ? shared_module : static_module, 'cofab-shared': shared_module}
  configure_file(input: 'cofab.pc.in', output: name + '.pc', configuration: package + module, install_dir: libdir / 'pkgconfig')
endforeach
foreach name : ['cofab-config.cmake', 'cofab-config-version.cmake']
  configure_file(input: name + '.in', output: name, configuration: package, install_dir: libdir / 'cmake/cofab')
endforeach
