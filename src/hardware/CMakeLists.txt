add_layer(hardware kw_base)
set_source_files_properties(launch_list.cpp PROPERTIES COMPILE_OPTIONS -O2 SKIP_PRECOMPILE_HEADERS ON)  # in every call
