add_layer(data kw_search nlohmann_json::nlohmann_json)
find_package(PkgConfig REQUIRED)
pkg_check_modules(libgit2 REQUIRED IMPORTED_TARGET GLOBAL libgit2>=1.5)
target_link_libraries(kw_data PRIVATE PkgConfig::libgit2)
