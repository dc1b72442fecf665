add_layer(app kw_data nlohmann_json::nlohmann_json)
target_compile_definitions(kw_app PRIVATE KERNELWRIGHT_VERSION="${PROJECT_VERSION}")
find_package(OpenSSL REQUIRED)
target_link_libraries(kw_app PRIVATE PkgConfig::httplib OpenSSL::Crypto)
