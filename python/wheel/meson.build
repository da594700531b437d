# rdma-core must match the host's drivers, so a wheel cannot bring it, and the host may have none. The wheel links this
# library in its place. It is an ELF auxiliary filter: the dynamic linker takes each function from the first of these
# libraries that the host has, and from here only if none has it.
filter_args = []
foreach name : ['librdmacm.so.1', 'libefa.so.1', 'libibverbs.so.1', 'libnl-3.so.200']
  filter_args += '-Wl,--auxiliary=' + name
endforeach

optional_rdma = declare_dependency(
  link_with: shared_library(
    'cofab-rdma',
    'absent.cpp',
    link_args: [filter_args, meson.current_source_dir() / 'absent.ld'],
    link_depends: 'absent.ld',
  ),
)
