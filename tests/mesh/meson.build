mesh_tests = executable(
  'mesh_tests',
  'broadcast.cpp',
  'collectives.cpp',
  'formats.cpp',
  'membership.cpp',
  'mismatch.cpp',
  'programs.cpp',
  cpp_args: [
    '-DMESH_EXAMPLE="@0@"'.format(mesh_example.full_path()),
    '-DCOFAB_TOOL="@0@"'.format(cofab_tool.full_path()),
    '-DHAS_PMIX=@0@'.format(pmix.found()),
  ],
  dependencies: [test_dep, nlohmann_json],
)
test('mesh', mesh_tests, args: '--source-file-exclude=*programs.cpp,*mismatch.cpp', timeout: 300)
test(
  'mesh programs',
  mesh_tests,
  args: '--source-file=*programs.cpp,*mismatch.cpp',
  depends: [mesh_example, cofab_tool],
  env: {'LSAN_OPTIONS': 'print_suppressions=0:suppressions=@0@/leaks.supp'.format(meson.current_source_dir())},
  is_parallel: false,
  timeout: 600,
)
