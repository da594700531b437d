mesh_sources = files()
