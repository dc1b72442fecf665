add_layer(app kw_data nlohmann_json::nlohmann_json)
target_compile_definitions(kw_app PRIVATE KERNELWRIGHT_VERSION="${PROJECT_VERSION}")
find_package(OpenSSL REQUIRED)
find_package(httplib CONFIG QUIET GLOBAL)
if(NOT httplib_FOUND)  # Debian's has no file for CMake
  find_package(PkgConfig REQUIRED)
  pkg_check_modules(httplib REQUIRED IMPORTED_TARGET GLOBAL cpp-httplib)
  add_library(httplib::httplib ALIAS PkgConfig::httplib)
endif()
target_link_libraries(kw_app PRIVATE httplib::httplib OpenSSL::Crypto anl)  # getaddrinfo_a, before glibc 2.34

# The report's page, with its style and script inside it, as a string.
file(READ report/page.css REPORT_STYLE)
file(READ report/page.js REPORT_SCRIPT)
file(READ report/page.html page)
string(CONFIGURE "${page}" page @ONLY)
file(CONFIGURE OUTPUT report_page.h CONTENT "#pragma once\ninline constexpr char kReportPage[] = R\"page(@page@)page\";\n" @ONLY)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS report/page.css report/page.js report/page.html)
set_source_files_properties(report/report.cpp PROPERTIES INCLUDE_DIRECTORIES ${CMAKE_CURRENT_BINARY_DIR})
