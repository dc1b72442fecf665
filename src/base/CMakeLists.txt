find_library(CSV_LIBRARY csv REQUIRED)
find_package(OpenSSL REQUIRED)
add_layer(base ${CSV_LIBRARY})
target_link_libraries(kw_base PRIVATE OpenSSL::Crypto)
