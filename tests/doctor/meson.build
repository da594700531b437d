test('doctor', find_program('doctor.py'), args: cofab_tool, depends: faulty_fabric, env: {'COFAB_TEST_SANITIZERS': get_option('b_sanitize')}, timeout: 300)
