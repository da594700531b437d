mesh_sources = files(
  'collectives.cpp',
  'hosts.cpp',
  'mesh.cpp',
  'mesh_core.cpp',
  'own_addresses.cpp',
  'slurm.cpp',
  'wire.cpp',
  pmix.found() ? 'launcher_pmix.cpp' : 'launcher_none.cpp',
)
