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
public_modules = liburing.found() ? ['liburing'] : []
private_modules = ['librdmacm', 'libibverbs', 'fmt', 'libsodium']
if get_option('default_library') == 'static'
  public_modules += private_modules
  private_modules = []
endif

libdir_to_prefix = []
foreach level : libdir.split('/')
  libdir_to_prefix += '..'
endforeach

package = configuration_data({
  'version': meson.project_version(),
  'libdir': libdir,
  'includedir': includedir,
  'libdir_to_prefix': '/'.join(libdir_to_prefix),
  'library_file': fs.name(cofab_library.full_path()),
  'public_modules': ' '.join(public_modules),
  'private_modules': ' '.join(private_modules),
  'backend_flags': ' '.join(backend_flags),
  'asio_dir': bundle_asio ? bundle_dir : includedir,
  'asio_flags': bundle_asio ? '-isystem${prefix}/' + bundle_dir : '',
})

foreach name, directory : {
  'cofab.pc': 'pkgconfig',
  'cofab-config.cmake': 'cmake/cofab',
  'cofab-config-version.cmake': 'cmake/cofab',
}
  configure_file(input: name + '.in', output: name, configuration: package, install_dir: libdir / directory)
endforeach
