rpc_sources = files('client.cpp', 'connection.cpp', 'server.cpp', 'wire.cpp')
