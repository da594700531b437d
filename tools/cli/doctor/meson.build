doctor_library = static_library(
  'doctor',
  files(
    '../../../runtime/fabric/survey.cpp',
    'command.cpp',
    'device_checks.cpp',
    'examination.cpp',
    'exchange.cpp',
    'memory_checks.cpp',
    'process_checks.cpp',
    'promises.cpp',
    'provider_checks.cpp',
    'rdma_devices.cpp',
    'remedies.cpp',
    'report.cpp',
    'self_test.cpp',
  ),
  dependencies: [cofab_internal_dep, measure_dep, libfabric_headers, verbs],
)
