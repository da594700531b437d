project('asio', 'cpp', version: '1.36.0', license: 'BSL-1.0')

asio_dep = declare_dependency(
  include_directories: include_directories('include', is_system: true),
  variables: {'includedir': meson.current_source_dir() / 'include'},
)
