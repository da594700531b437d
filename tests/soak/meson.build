executable('soak_clients', 'clients.cpp', include_directories: '../../examples/services', dependencies: [service_deps, nlohmann_json],
  build_by_default: false)
