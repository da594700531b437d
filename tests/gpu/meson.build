cuda_stand_in = shared_library(
  'cuda',
  files('stand_in/contexts.cpp', 'stand_in/memory.cpp', 'stand_in/streams.cpp'),
  soversion: '1',
  include_directories: private_includes,
  dependencies: [threads, verbs],
)

cuda_headers = '/usr/local/cuda/include'
if import('fs').exists(cuda_headers / 'cuda.h')
  static_library('cuda_abi_check', 'abi_check.cpp', cpp_args: '-isystem' + cuda_headers, include_directories: private_includes)
endif

# It uses whichever libcuda.so.1 the linker finds.
gpu_tests = executable(
  'gpu_tests',
  files('program.cpp', 'broadcast.cpp', 'direct.cpp', 'faults.cpp', 'messages.cpp', 'threads.cpp', 'transfers.cpp'),
  link_depends: cuda_stand_in,
  dependencies: test_dep,
)
on_stand_in = environment()
on_stand_in.prepend('LD_LIBRARY_PATH', meson.current_build_dir())
test('gpu', gpu_tests, env: on_stand_in, timeout: 300)
test('gpu tools', find_program('tools.py'), args: cofab_tool, env: on_stand_in, depends: cuda_stand_in, timeout: 120)
