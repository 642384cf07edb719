"""Where an optimizer's state lies, and how it gets to the kernels.

`memory.Store` keeps it beside the parameters, `host.HostStore` on the host, and `file.FileStore`
in a file. A store sees arrays of bytes, and never what they mean.
"""
