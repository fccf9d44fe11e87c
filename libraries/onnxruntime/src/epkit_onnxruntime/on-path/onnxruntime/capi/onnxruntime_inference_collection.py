from epkit import InferenceSession, IOBinding, OrtValue

__all__ = ["IOBinding", "InferenceSession", "OrtValue", "Session"]
Session = InferenceSession
