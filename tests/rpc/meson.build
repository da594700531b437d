rpc_test_sources = files('calls.cpp', 'handlers.cpp', 'loans.cpp', 'wire.cpp')
rpc_test_flags = []

protoc = find_program('protoc', required: false)
protobuf = dependency('protobuf-lite', include_type: 'system', required: false)
if protoc.found() and protobuf.found()
  rpc_test_sources += custom_target(
    input: 'sample.proto',
    output: ['sample.pb.cc', 'sample.pb.h'],
    command: [protoc, '--proto_path=@CURRENT_SOURCE_DIR@', '--cpp_out=@OUTDIR@', '@INPUT@'],
  )
  rpc_test_flags += '-DCOFAB_TEST_PROTOBUF'
endif

rpc_tests = executable('rpc_tests', rpc_test_sources, cpp_args: rpc_test_flags, dependencies: [test_dep, protobuf])
test('rpc', rpc_tests, timeout: 300)

# Apart, so that the two compile at once.
openssl = dependency('openssl', include_type: 'system', required: false)
service_tests = executable(
  'service_tests',
  'byte_stream.cpp',
  'channels.cpp',
  'disclosure.cpp',
  'fairness.cpp',
  'replicas.cpp',
  'streams.cpp',
  'threads.cpp',
  'types.cpp',
  cpp_args: openssl.found() ? ['-DCOFAB_TEST_OPENSSL'] : [],
  dependencies: [test_dep, openssl, sodium],
)
test('rpc services', service_tests, timeout: 300)

services = find_program('services.py')
test('rpc_echo', services, args: [rpc_echo_example, 'Echo'])
test('page_store', services, args: [page_store_example, 'PageStore'], timeout: 300)
if asio_has_files
  test('file_server', services, args: [file_server_example, 'FileServer'], timeout: 300)
endif
