from importlib.util import find_spec

if not (find_spec("fastapi") and find_spec("openai")):
    collect_ignore_glob = ["test_*.py"]
