harness_dep = declare_dependency(
  link_with: static_library('harness', 'harness.cpp', dependencies: measure_dep),
  dependencies: measure_dep,
)

executable('libfabric_peer', 'libfabric_peer.cpp', 'raw_connection.cpp', dependencies: [harness_dep, libfabric])
executable('asio_peer', 'asio_peer.cpp', dependencies: [harness_dep, asio, threads])
executable('footprint', 'footprint.cpp', dependencies: [harness_dep, cofab_dep])
executable('overhead', 'overhead.cpp', dependencies: [cofab_internal_dep, cli11])
