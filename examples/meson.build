echo_example = executable('echo', 'echo.cpp', dependencies: cofab_dep)
remote_write_example = executable('remote_write', 'remote_write.cpp', dependencies: cofab_dep)

subdir('services')
