"""The Python half of the plugin library, which carries an epkit provider into onnxruntime.

    onnxruntime's graph → `reading` → one model → `claims` → groups → `fused` → a session each

`provider` has the objects that the native half calls.
"""
