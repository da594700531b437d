rpc_echo_example = executable('rpc_echo', 'rpc_echo.cpp', dependencies: cofab_dep)
