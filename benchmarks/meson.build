# Only `./dev bench` builds these.
harness_dep = declare_dependency(
  link_with: static_library('harness', 'harness.cpp', dependencies: measure_dep, build_by_default: false),
  dependencies: measure_dep,
)

foreach name, parts : {
  'libfabric_peer': {'sources': 'raw_connection.cpp', 'dependencies': [harness_dep, libfabric]},
  'asio_peer': {'dependencies': [harness_dep, asio, threads]},
  'ring_peer': {'dependencies': harness_dep},
  'registrations': {'dependencies': [cofab_dep, fmt]},
  'footprint': {'dependencies': [harness_dep, cofab_dep]},
  'calls': {'dependencies': [harness_dep, cofab_dep]},
  'encoding': {'dependencies': [harness_dep, cofab_dep]},
  'blocks': {'dependencies': [harness_dep, cofab_dep]},
  'broadcast': {'dependencies': [harness_dep, cofab_dep]},
  'paths': {'dependencies': [harness_dep, cofab_dep]},
  'threads': {'dependencies': [harness_dep, cofab_dep]},
  'waiting': {'dependencies': [harness_dep, cofab_dep]},
  'overhead': {'dependencies': [cofab_internal_dep, cli11]},
}
  executable(name, name + '.cpp', kwargs: parts, build_by_default: false)
endforeach

grpc = dependency('grpc++', include_type: 'system', required: false)
if grpc.found()
  executable('grpc_peer', 'grpc_peer.cpp', dependencies: [harness_dep, grpc], build_by_default: false)
endif

# Not through pkg-config, whose path would then offer the prefix's other libraries to the whole build.
if get_option('capnp') != ''
  capnp_libraries = get_option('capnp') / 'lib'
  executable(
    'capnp_peer',
    'capnp_peer.cpp',
    dependencies: harness_dep,
    cpp_args: ['-isystem', get_option('capnp') / 'include'],
    link_args: ['-L' + capnp_libraries, '-lcapnp-rpc', '-lcapnp', '-lkj-async', '-lkj'],
    build_rpath: capnp_libraries,
    build_by_default: false,
  )
endif
