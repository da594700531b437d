mesh_sources = files(
  'collectives.cpp',
  'hosts.cpp',
  'job_joining.cpp',
  'launcher.cpp',
  'launcher_meeting.cpp',
  'launcher_pmi.cpp',
  'mesh.cpp',
  'mesh_core.cpp',
  'own_addresses.cpp',
  'wire.cpp',
  pmix.found() ? 'launcher_pmix.cpp' : 'launcher_none.cpp',
)
