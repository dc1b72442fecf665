find_package(OpenSSL REQUIRED)
add_layer(base)
target_link_libraries(kw_base PRIVATE OpenSSL::Crypto)
