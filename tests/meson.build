# One header, for which Debian has no pkg-config file.
doctest = declare_dependency()
if not cpp.has_header('doctest/doctest.h')
  message('doctest is missing, so the tests are not built')
  subdir_done()
endif

# Optimised, unlike the tests themselves: it fills and checks every byte that they move.
test_support = static_library(
  'test_support',
  'support/main.cpp',  # First, so that doctest is implemented even when these are compiled together.
  'support/environment.cpp',
  'support/pattern.cpp',
  'support/process.cpp',
  'support/relay.cpp',
  'support/stage.cpp',
  dependencies: [cofab_internal_dep, doctest],
)
test_flags = ['-O0', '-U_FORTIFY_SOURCE']
test_dep = declare_dependency(
  link_whole: test_support,
  compile_args: test_flags,
  include_directories: include_directories('.'),
  dependencies: [cofab_internal_dep, doctest],
)

subdir('docs')

programs = configuration_data()
programs.set_quoted('README_PROGRAM', readme_program.full_path())
programs.set_quoted('ECHO_EXAMPLE', echo_example.full_path())
programs.set_quoted('REMOTE_WRITE_EXAMPLE', remote_write_example.full_path())
programs.set_quoted('TWO_HOSTS_TOOL', meson.project_source_root() / 'tools/two-hosts')
configure_file(output: 'programs.hpp', configuration: programs)
core_test_support = static_library(
  'core_test_support',
  'support/heap_counter.cpp',
  'support/own_network.cpp',
  'support/remote_peer.cpp',
  'support/tampering.cpp',
  cpp_args: test_flags,
  dependencies: [cofab_internal_dep, doctest],
)
cofab_tests = executable(
  'cofab_tests',
  'core/examples_test.cpp',
  'core/fast_path_test.cpp',
  'core/hostile_test.cpp',
  'core/limits_test.cpp',
  'core/messages_test.cpp',
  'core/operations_test.cpp',
  'core/paths_test.cpp',
  'core/processes_test.cpp',
  'core/rails_test.cpp',
  'core/ring_test.cpp',
  'core/rma_test.cpp',
  'core/safety_test.cpp',
  'core/setup_test.cpp',
  'core/threads_test.cpp',
  link_whole: core_test_support,
  dependencies: [test_dep, sodium],
)
test('core', cofab_tests, depends: [readme_program, echo_example, remote_write_example], timeout: 600, priority: 1)

faulty_fabric = shared_module('faulty_fabric', 'support/faulty_fabric.cpp', dependencies: libfabric_headers)
host_tests = executable(
  'host_tests',
  'core/event_loop_test.cpp',
  'core/forks_test.cpp',
  'core/host_test.cpp',
  'core/providers_test.cpp',
  'core/refusals_test.cpp',
  'core/spin_test.cpp',
  'support/own_network.cpp',
  'support/remote_peer.cpp',
  'support/tampering.cpp',
  cpp_args: '-DFAULTY_FABRIC="@0@"'.format(faulty_fabric.full_path()),
  link_depends: faulty_fabric,
  dependencies: [test_dep, libfabric_headers, sodium],
)
test('host', host_tests, timeout: 300)
test('protocol', executable('protocol_tests', 'core/machines_test.cpp', 'core/protocol_test.cpp', dependencies: [test_dep, sodium]))

simulated_world = static_library(
  'simulated_world',
  'simulation/cluster.cpp',
  'simulation/connection.cpp',
  'simulation/machine.cpp',
  'simulation/simulated_gpu.cpp',
  'simulation/simulated_link.cpp',
  'simulation/simulated_path.cpp',
  'simulation/world.cpp',
  dependencies: [cofab_internal_dep, sodium],
)
test('scripts', executable('script_tests', 'simulation/scripts.cpp', link_with: simulated_world, dependencies: [test_dep, sodium]), timeout: 120)
simulate = executable(
  'simulate',
  'simulation/broadcast_workload.cpp',
  'simulation/core_workload.cpp',
  'simulation/main.cpp',
  'simulation/overload_workload.cpp',
  'simulation/services_workload.cpp',
  'support/pattern.cpp',
  link_with: simulated_world,
  dependencies: [cofab_internal_dep, sodium, cli11],
)
test('simulation', simulate, args: ['--seeds', get_option('b_sanitize') == 'none' ? '2000' : '150'], timeout: 300)

executable('thread_tests', 'core/threads_test.cpp', 'rpc/threads.cpp', dependencies: test_dep, build_by_default: false)

if get_option('fuzz')
  fuzzers = []
  foreach target : ['descriptor', 'frames', 'handshake', 'packets', 'scribbles', 'services']
    fuzzers += executable(
      'fuzz_' + target,
      'fuzz' / target + '.cpp',
      link_args: '-fsanitize=fuzzer',
      dependencies: [cofab_internal_dep, sodium],
    )
  endforeach
  alias_target('fuzzers', fuzzers)
endif

subdir('mesh')
subdir('rpc')
subdir('soak')
subdir('doctor')
subdir('efa')
subdir('gpu')
