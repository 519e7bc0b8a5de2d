"""Compiling GBNF, regexes, choices and JSON Schemas, and following them token by token."""
