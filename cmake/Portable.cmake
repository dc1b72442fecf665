# The toolchain that wheel_backend.py fetches: Clang, with the headers and libraries of glibc 2.28.
cmake_path(SET toolchain NORMALIZE ${CMAKE_CURRENT_LIST_DIR}/../build/toolchain)
set(tools ${toolchain}/tools)
set(triple ${CMAKE_HOST_SYSTEM_PROCESSOR}-conda-linux-gnu)

set(CMAKE_C_COMPILER ${tools}/bin/${triple}-clang)
set(CMAKE_CXX_COMPILER ${tools}/bin/${triple}-clang++)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_SYSROOT ${tools}/${triple}/sysroot)
# Python's headers are the oldest supported release's, whichever runs the build.
set(CMAKE_CXX_FLAGS_INIT "-I${tools}/include/python3.11")
# From Clang 16 on, nlohmann's operators for C++20 do not find `text == json`.
string(APPEND CMAKE_CXX_FLAGS_INIT " -DJSON_HAS_THREE_WAY_COMPARISON=0")
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG" CACHE STRING "")

# Nothing is taken from the system.
set(CMAKE_PREFIX_PATH ${tools})
set(CMAKE_FIND_USE_CMAKE_SYSTEM_PATH OFF)
set(PKG_CONFIG_EXECUTABLE ${tools}/bin/pkg-config CACHE FILEPATH "")
set(ENV{PKG_CONFIG_PATH} "")

# The C++ library must be the process's, for exceptions to cross into nanobind's back end. So the modules link to the
# oldest one that a supported system has, and take only what that lacks from the static library of their own headers.
set(CMAKE_CXX_STANDARD_LIBRARIES
    "-nostdlib++ ${toolchain}/oldest/lib/libstdc++.so.6 -l:libstdc++.a -Wl,--exclude-libs,ALL")
