cli11 = dependency('CLI11', include_type: 'system')
nlohmann_json = dependency('nlohmann_json', include_type: 'system')

# Timing and process set-up, shared with the benchmarks so that every contender is measured in the same way.
measure_dep = declare_dependency(
  link_with: static_library('measure', 'measure/process.cpp', dependencies: fmt),
  include_directories: include_directories('.'),
  dependencies: [fmt, cli11, nlohmann_json],
)

cli_library = static_library(
  'cli',
  files(
    'cli/console.cpp',
    'cli/perf/all_to_all.cpp',
    'cli/perf/command.cpp',
    'cli/perf/control.cpp',
    'cli/perf/memory_tests.cpp',
    'cli/perf/message_tests.cpp',
    'cli/perf/plan.cpp',
    'cli/perf/report.cpp',
    'cli/perf/roles.cpp',
    'cli/perf/rpc_test.cpp',
    'cli/perf/tests.cpp',
  ),
  dependencies: [cofab_internal_dep, measure_dep],
)
cli_dep = declare_dependency(link_with: cli_library, dependencies: [cofab_dep, measure_dep])

subdir('cli/doctor')

tool_dep = declare_dependency(
  link_with: static_library('tool', 'cli/tool.cpp', link_with: doctor_library, dependencies: cli_dep),
  include_directories: include_directories('.'),
)

if get_option('wheel')
  subdir_done()
endif

cofab_tool = executable('cofab', 'cli/main.cpp', dependencies: tool_dep, install: true)

test('perf', find_program('tests/perf.py'), args: cofab_tool, timeout: 300)

tools_doctest = dependency('doctest', include_type: 'system', required: false, disabler: true)
test(
  'perf parts',
  executable('perf_parts', 'tests/perf_parts.cpp', dependencies: [cli_dep, tools_doctest], build_by_default: false),
)
