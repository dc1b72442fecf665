add_layer(kernels kw_base)

# The templates are part of every file that uses them, so the library holds their text.
file(GLOB texts CONFIGURE_DEPENDS device/*.cuh sm90/*.cuh)
embed_texts(source.cpp texts.inc ${texts})
