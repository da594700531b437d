doctest = dependency('doctest', include_type: 'system', required: false)
if not doctest.found()
  message('doctest is missing, so the tests are not built')
  subdir_done()
endif

# Optimised, unlike the tests themselves: it fills and checks every byte that they move.
test_support = static_library(
  'test_support',
  'support/environment.cpp',
  'support/main.cpp',
  'support/process.cpp',
  'support/stage.cpp',
  dependencies: [cofab_internal_dep, doctest],
)
test_dep = declare_dependency(
  link_whole: test_support,
  compile_args: ['-O0', '-U_FORTIFY_SOURCE'],
  include_directories: include_directories('.'),
  dependencies: [cofab_internal_dep, doctest],
)

subdir('mesh')
subdir('rpc')
subdir('doctor')
