"""A store in Ollama's layout. tests/slow/ollama has Ollama itself write one."""

import hashlib
import json


def store_model(store, name, **layers):
    """`name` is HOST/NAMESPACE/MODEL/TAG, and each layer is a path, bytes, or a value for JSON."""
    listed = []
    for kind, content in layers.items():
        data = content.read_bytes() if hasattr(content, "read_bytes") else content
        data = data if isinstance(data, bytes) else json.dumps(data).encode()
        digest = hashlib.sha256(data).hexdigest()
        (store / "blobs").mkdir(parents=True, exist_ok=True)
        (store / "blobs" / f"sha256-{digest}").write_bytes(data)
        listed.append({"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"})
    manifest = store / "manifests" / name
    manifest.parent.mkdir(parents=True, exist_ok=True)
    manifest.write_text(json.dumps({"schemaVersion": 2, "layers": listed}))
    return manifest
