rpc_echo_example = executable('rpc_echo', 'rpc_echo.cpp', dependencies: cofab_dep)

service_deps = [cofab_dep, fmt, dependency('CLI11', include_type: 'system')]

if asio_has_files
  file_server_example = executable('file_server', 'file_server.cpp', dependencies: [service_deps, sodium])
endif

prometheus = dependency('prometheus-cpp-pull', include_type: 'system', required: false)
page_store_example = executable(
  'page_store',
  'page_store.cpp',
  cpp_args: prometheus.found() ? ['-DWITH_PROMETHEUS'] : [],
  dependencies: [service_deps, prometheus],
)
