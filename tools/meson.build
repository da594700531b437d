cli11 = dependency('CLI11', include_type: 'system')
nlohmann_json = dependency('nlohmann_json', include_type: 'system')

# Timing and process set-up, shared with the benchmarks so that every contender is measured in the same way.
measure_dep = declare_dependency(
  link_with: static_library('measure', 'measure/process.cpp', dependencies: fmt),
  include_directories: include_directories('.'),
  dependencies: [fmt, cli11, nlohmann_json],
)

cofab_tool = executable(
  'cofab',
  files(
    'cli/console.cpp',
    'cli/main.cpp',
    'cli/perf/command.cpp',
    'cli/perf/control.cpp',
    'cli/perf/memory_tests.cpp',
    'cli/perf/message_tests.cpp',
    'cli/perf/plan.cpp',
    'cli/perf/report.cpp',
    'cli/perf/roles.cpp',
    'cli/perf/tests.cpp',
  ),
  cpp_args: '-DCOFAB_TOOL_VERSION="@0@"'.format(meson.project_version()),
  dependencies: [cofab_dep, measure_dep],
  install: true,
)
