rpc_sources = files('client.cpp', 'codec.cpp', 'connection.cpp', 'loan.cpp', 'served_call.cpp', 'server.cpp', 'wire.cpp')
