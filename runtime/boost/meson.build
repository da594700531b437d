# Lets the project's own sources write <asio/...> and asio:: for Boost's.
boost_headers = asio.get_variable('includedir', default_value: '/usr/include') / 'boost'
run_command('ln', '-sf', boost_headers / 'asio', boost_headers / 'asio.hpp', meson.current_build_dir(), check: true)
add_project_arguments(
  '-isystem' + meson.current_build_dir(),
  '-include' + meson.current_source_dir() / 'asio_alias.hpp',
  language: 'cpp',
)
