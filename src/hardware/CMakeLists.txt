add_layer(hardware kw_base)
