"""The steps from a JSON Schema to Lark: reading, shapes, writing. `decoding.schema` is the way in."""
