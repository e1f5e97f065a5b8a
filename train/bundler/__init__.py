"""Join a trainer and the modules that it uses into one file, which needs only torch, numpy and safetensors.

This package needs only the standard library, so a login node answers at once. Start reading at making.py.
"""
