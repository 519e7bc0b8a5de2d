"""The Triton kernels. They compile on Triton 3.1 and later, and run on a CPU under its interpreter.

Offsets into the pool have 64 bits. All others have 32, so no other tensor may have 2**31 elements.
"""
