# It is preloaded into every program that a test starts, so it must need no sanitizer's runtime.
shared_module(
  'efa_stand_in',
  'completion_queue.cpp',
  'devices.cpp',
  'domains.cpp',
  'host.cpp',
  'memory_keys.cpp',
  'queue_pair.cpp',
  'receiver.cpp',
  'sender.cpp',
  'wire.cpp',
  cpp_args: '-fno-sanitize=all',
  link_args: '-fno-sanitize=all',
  include_directories: private_includes,
  dependencies: [threads, verbs.partial_dependency(compile_args: true, includes: true)],
  build_by_default: false,
)

executable(
  'efa_tests',
  'provider_test.cpp',
  link_whole: core_test_support,
  dependencies: [test_dep, sodium, libfabric_headers],
  build_by_default: false,
)

executable(
  'cxi_tests',
  'cxi_habits.cpp',
  'cxi_test.cpp',
  dependencies: [test_dep, libfabric_headers],
  export_dynamic: true,
  build_by_default: false,
)
