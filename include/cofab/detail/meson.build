# Asio's settings that change what the library shares with a program, and what each changes.
layout_settings = {
  'ENABLE_HANDLER_TRACKING': 'the layout of every handler',
  'CUSTOM_HANDLER_TRACKING': 'the layout of every handler',
  'DISABLE_THREADS': 'the locks in an io_context',
  'DISABLE_EVENTFD': 'how an io_context is woken',
  'USE_TS_EXECUTOR_AS_DEFAULT': 'the type of the executor',
  'RECYCLING_ALLOCATOR_CACHE_SIZE': 'the layout of the cache that each thread keeps',
}
layout_checks = ''
foreach setting, effect : layout_settings
  macro = asio_prefix + setting
  is_set = cpp.compiles('#ifndef @0@\n#error unset\n#endif'.format(macro))
  if setting.endswith('_SIZE')
    # Asio defines it by itself.
    size = is_set ? cpp.get_define(macro) : '2'
    differs = 'defined(@0@) && @0@ != @1@'.format(macro, size)
  else
    differs = '@0@defined(@1@)'.format(is_set ? '!' : '', macro)
  endif
  complaint = '@0@ changes @1@, and cofab was built otherwise: build both with the same setting'.format(macro, effect)
  layout_checks += '\n#if @0@\n#error "@1@"\n#endif\n'.format(differs, complaint)
endforeach

foreach header : ['asio_checks.hpp', 'build_config.hpp']
  configure_file(
    input: header + '.in',
    output: header,
    configuration: {
      'version': meson.project_version(),
      'boost': with_boost ? 1 : 0,
      'asio_version': asio_number,
      'prefix': asio_prefix,
      'layout_checks': layout_checks,
    },
    install_dir: get_option('includedir') / 'cofab/detail',
  )
endforeach
