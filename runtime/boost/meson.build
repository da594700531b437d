# Lets the project's own sources write <asio/...> and asio:: for Boost's.
# Meson finds a Boost by these variables, and does not say where it is.
boost_headers = run_command('sh', '-c', 'printf %s "${BOOST_INCLUDEDIR:-${BOOST_ROOT:-/usr}/include}"', check: true).stdout()
boost_headers = boost_headers / 'boost'
run_command('ln', '-sf', boost_headers / 'asio', boost_headers / 'asio.hpp', meson.current_build_dir(), check: true)
add_project_arguments(
  '-isystem' + meson.current_build_dir(),
  '-include' + meson.current_source_dir() / 'asio_alias.hpp',
  language: 'cpp',
)
