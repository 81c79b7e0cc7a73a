"""The passes that come before differentiation: they decide which reducers are spelled out, inlined or stored."""
