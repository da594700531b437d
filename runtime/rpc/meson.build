rpc_sources = files()
