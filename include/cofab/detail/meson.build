asio_version_parts = asio.version().split('.')
build_config = configure_file(
  input: 'build_config.hpp.in',
  output: 'build_config.hpp',
  configuration: {
    'version': meson.project_version(),
    'io_uring': liburing.found() ? 1 : 0,
    'asio_version': asio_version_parts[0].to_int() * 100000 + asio_version_parts[1].to_int() * 100
    + asio_version_parts.get(2, '0').to_int(),
  },
  install_dir: get_option('includedir') / 'cofab/detail',
)
