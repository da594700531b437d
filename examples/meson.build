echo_example = executable('echo', 'echo.cpp', dependencies: cofab_dep)
remote_write_example = executable('remote_write', 'remote_write.cpp', dependencies: cofab_dep)
mesh_example = executable('mesh', 'mesh.cpp', dependencies: [cofab_dep, fmt, dependency('CLI11', include_type: 'system')])
if with_boost
  executable('http_gateway', 'http_gateway.cpp', dependencies: cofab_dep)
endif

subdir('services')
