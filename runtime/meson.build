cofab_library = library(
  'cofab',
  files(),
  include_directories: [public_includes, private_includes],
  cpp_args: backend_flags,
  dependencies: [asio, liburing, threads, libfabric, rdmacm, fmt, sodium],
  install: true,
)
