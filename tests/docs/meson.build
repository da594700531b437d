# The code in the docs is compiled and linked, and the suite runs the README's program.
pages = ['README.md', 'docs/cluster.md', 'docs/gpu.md', 'docs/guide.md', 'docs/processes.md', 'docs/rails.md', 'docs/rpc.md', 'docs/tutorial.md']
page_files = []
foreach page : pages
  page_files += files(meson.project_source_root() / page)
endforeach
docs_code = custom_target(
  input: page_files,
  output: ['readme.cpp', 'snippets.cpp'],
  command: [find_program('extract.py'), '@OUTPUT@', '@INPUT@'],
)
# The manual is written for standalone Asio.
readme_program = executable('readme', with_boost ? docs_code[0] : docs_code, cpp_args: test_flags, dependencies: cofab_dep)
