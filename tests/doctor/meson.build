test('doctor', find_program('doctor.py'), args: cofab_tool, timeout: 300)
